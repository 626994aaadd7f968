"""The docs' figures come from the record, and from nowhere else."""

import hashlib
import re

import pytest

import record
import tables
from figures import FIGURES

PAGES = tables.pages(record.ROOT)
TWO_SHAPES = {
    "card": "H",
    "score": {
        "benchmarks": [{"batch": 2, "n": 8, "us": 1, "torch_us": 32}, {"batch": 1, "n": 9, "us": 2, "torch_us": 4}]
    },
    "sweeps": {"torch_loops": [{"batch": 2, "n": 8, "torch_us": 8}, {"batch": 1, "n": 9, "torch_us": 50}]},
    "api": {"ranked": [{"batch": 2, "n": 8, "full_us": 16}, {"batch": 1, "n": 9, "full_us": 2}]},
    "audit": {"counted": 1500, "failures": [{}]},
}


def test_the_docs_are_current():
    assert tables.main(["--check"]) == 0


def test_every_passage_stands_once_and_no_table_of_figures_stands_outside_one():
    texts = {page.name: page.read_text() for page in PAGES}
    assert sorted(match[2] for text in texts.values() for match in tables.PASSAGE.finditer(text)) == sorted(FIGURES)
    assert [name for name, text in texts.items() if "--:|" in tables.PASSAGE.sub("", text).replace(" ", "")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], f"{path}#{anchor}"


def test_the_headline_is_a_geometric_mean_with_its_range_and_its_failures():
    text = " ".join(FIGURES["headline"](TWO_SHAPES).split())
    for claim in ("**8.0× as fast", "from 2× to 32×", "4.0× against torch's quickest", "fails 1 of the 1,500", "2.0×."):
        assert claim in text


def test_only_the_text_between_the_markers_is_replaced(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- record: torch_loops -->\nold\n<!-- /record -->\nafter\n")
    lines = tables.refreshed(page, TWO_SHAPES).splitlines()
    assert (lines[0], lines[4], lines[-1]) == ("before", "| 2×8 | 32.0 | 8.0 | 8.0× |", "after")
    assert "old" not in lines
    assert "does not hold" in tables.refreshed(page, {})


def test_figures_of_another_submission_say_so():
    same = hashlib.sha256((record.ROOT / "submission.py").read_bytes()).hexdigest()
    assert "earlier" not in tables.passage("headline", TWO_SHAPES | {"submission_sha256": same})
    assert "an earlier `submission.py`" in tables.passage("headline", TWO_SHAPES | {"submission_sha256": "0" * 64})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("<!-- record: other -->\n<!-- /record -->\n", "no passage called 'other'"),
        ("<!-- record: api -->\nprose\n<!-- record: sizes -->\n<!-- /record -->\n", "never closed"),
    ],
)
def test_a_bad_marker_is_named_and_swallows_nothing(tmp_path, text, complaint):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(record.RecordError, match=complaint):
        tables.refreshed(tmp_path / "page.md", TWO_SHAPES)
