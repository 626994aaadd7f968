"""The solves' kernels, run on the CPU emulator. Sizes are chosen so that few specialisations are built."""

import ctypes
from dataclasses import replace

import pytest
import torch

from emulator import HostCall, emulate
from matrices import B200
from solve_cases import FLAGS_READ, KINDS, Case, every_flags, solution

SOLVES = ("solve_triangular", "cholesky_solve")
SQUARE = ("triangular_inverse", "cholesky_inverse", "cholesky_backward")


def run(case, family, inputs=None, **options):
    plan, inputs = case.plan(**options), inputs or case.inputs()
    assert plan.name == f"{case.operation}/{family}"
    result = solution(emulate(plan, *inputs))
    case.check(inputs, result)
    return result


def shapes_of(operation):
    """(family, n, lines): small, with rows that start on 16 bytes and rows that do not."""
    if operation in SQUARE:
        return [("threads", 6, 0), ("strips", 20, 0), ("strips", 31, 0)]
    if operation == "spd_solve":
        return [("threads", 6, 3), ("definite", 36, 5), ("definite", 63, 1)]
    return [
        ("threads", 6, 1),
        ("threads", 6, 131),
        ("vectors", 70, 1),
        ("vectors", 68, 1),
        ("strips", 20, 35),
        ("strips", 31, 9),
    ]


@pytest.mark.parametrize("operation", FLAGS_READ)
def test_every_flag(operation):
    for on in every_flags(operation):
        for family, n, lines in shapes_of(operation):
            run(
                Case(operation, 23 if n == 6 and lines < 9 else 2, n, lines, on, "lu" * ("unit" in on) or "dense"),
                family,
            )


@pytest.mark.parametrize(
    ("case", "family", "options"),
    [
        (Case("cholesky_solve", 2, 300, 5), "vectors", {}),
        (Case("solve_triangular", 1, 257, 2, "upper unit", "lu"), "vectors", {}),
        (Case("cholesky_backward", 1, 120, on="upper"), "strips", {}),
        (Case("solve_triangular", 1, 260, 130, "upper result_column_major", "qr"), "tiles", {"band": 2}),
        (Case("cholesky_solve", 3, 131, 20), "tiles", {"group": 2, "card": B200}),
        (Case("triangular_inverse", 1, 259, on="flipped"), "tiles", {}),
        (Case("triangular_inverse", 1, 132, on="transposed unit result_column_major", kind="lu"), "tiles", {}),
        (Case("cholesky_inverse", 1, 260, on="upper", kind="rbf"), "tiles", {"product": 0}),
        (Case("cholesky_inverse", 1, 259, kind="rbf"), "tiles", {"product": 1}),
        (Case("cholesky_inverse", 2, 148, on="upper", kind="rows"), "tiles", {"product": 1}),
        (Case("cholesky_inverse", 1, 148, dtype="float64"), "tiles", {"product": 1}),
        (Case("cholesky_backward", 2, 148, kind="rows"), "tiles", {}),
        (Case("cholesky_solve", 2, 200, 1, dtype="float64"), "vectors", {}),
        (Case("cholesky_backward", 1, 30, dtype="float64"), "strips", {}),
        (Case("cholesky_backward", 1, 148, dtype="float64"), "tiles", {}),
        (Case("cholesky_backward", 30, 6, dtype="float64"), "threads", {}),
    ],
    ids=str,
)
def test_larger_sizes_and_float64(case, family, options):
    run(case, family, **options)


@pytest.mark.parametrize(("lines", "family"), [(1, "vectors"), (40, "tiles")])
def test_faint_updates_are_not_lost(lines, family):
    run(Case("solve_triangular", 1, 900, lines, kind="faint"), family)


@pytest.mark.parametrize("kind", KINDS)
def test_hard_matrices(kind):
    for on in ("", "transposed"):
        run(Case("solve_triangular", 1, 100, 16, on, kind), "strips")
        run(Case("solve_triangular", 2, 140, 12, on, kind), "vectors")
    for operation in SQUARE:
        run(Case(operation, 1, 100, kind=kind), "strips")


@pytest.mark.parametrize("scale", [1, 1e-28, 1e28])
def test_lines_at_the_ends_of_the_range_beside_plain_ones(scale):
    """Unknowns and right-hand sides both reach from 1e-37 to 1e36, through narrow tiles and folded steps."""
    case = Case("solve_triangular", 1, 256, 18, kind="easy")
    triangle, sides = case.inputs()
    sizes = torch.tensor([1e-37 * max(scale, 1), 1, 1e36 * min(scale, 1)]).repeat(6)
    run(case, "tiles", [triangle * scale, sides / sides.abs().amax(1) * sizes])


@pytest.mark.parametrize(
    ("small", "by", "narrow"),
    [((0, 0), 1, True), ((200, slice(128)), 1e-6, False), ((slice(128, None), 7), 1e-6, False), ((200, 7), 0, False)],
    ids=["none", "a row", "a column", "a zero"],
)
def test_only_a_tile_without_small_entries_is_narrow(small, by, narrow):
    """Unknown 7 dwarfs the others, so their products would be lost wherever it meets a small entry."""
    case = Case("solve_triangular", 1, 256, 17, kind="easy")
    triangle, sides = case.inputs()
    triangle[0][small] *= by
    triangle[0, 8:128, 7], sides[0, 7] = 0, sides[0, 7] * 1e9
    result = run(case, "tiles", [triangle, sides], card=B200)
    assert torch.equal(result, emulate(case.plan(B200, narrow=0), triangle, sides)) != narrow


@pytest.mark.parametrize("kind", ["easy", "rows", "rbf"])
def test_only_pivots_near_the_identity_are_folded(kind):
    case = Case("solve_triangular", 1, 129, 17, kind=kind)
    results = [run(case, "tiles", fold=fold)[0, :16] for fold in (0, 1)]
    assert torch.equal(*results) == (kind != "easy")


EVERY_FAMILY = [(6, 3), (70, 1), (140, 2), (20, 35), (132, 17)]


@pytest.mark.parametrize(("n", "lines"), EVERY_FAMILY)
@pytest.mark.parametrize("poison", [0.0, float("nan")])
def test_a_bad_pivot_spoils_only_the_unknowns_from_there_on(n, lines, poison):
    case = Case("solve_triangular", 2, n, lines)
    triangle, sides = case.inputs()
    clean = emulate(case.plan(), triangle, sides, resident=1, seed=1)
    triangle[0, n - 3, n - 3] = poison
    result = emulate(case.plan(), triangle, sides, resident=4, seed=2)
    assert not result[0, n - 3 :].isfinite().any()
    assert torch.equal(result[0, : n - 3], clean[0, : n - 3]) and torch.equal(result[1], clean[1])


@pytest.mark.parametrize(("n", "lines"), [(20, 36), (132, 20)])
def test_inputs_that_start_anywhere(n, lines):
    case = Case("cholesky_solve", 1, n, lines, "sides_column_major")
    triangle, sides = case.inputs()
    shifted = [torch.cat([each.new_zeros(1), each.flatten()])[1:].view(each.shape) for each in (triangle, sides.mT)]
    assert torch.equal(emulate(case.plan(), shifted[0], shifted[1].mT), emulate(case.plan(), triangle, sides))


@pytest.mark.parametrize("n", [6, 50])
@pytest.mark.parametrize("poison", [-1.0, float("nan"), float("inf")])
def test_spd_solve_says_where_a_matrix_failed(n, poison):
    case = Case("spd_solve", 3, n, 2)
    matrices, sides = case.inputs()
    clean, _ = emulate(case.plan(), matrices, sides)
    matrices[1, n - 3, n - 3] = poison
    result, info = emulate(case.plan(), matrices, sides)
    assert info.tolist() == [0, n - 2, 0] and torch.equal(result[::2], clean[::2])


def test_a_batch_that_goes_in_parts(monkeypatch):
    monkeypatch.setattr("fastchol.engines.cuda.solve.tiles.SPARE_BYTES", 400_000)
    case = Case("solve_triangular", 3, 129, 17, "transposed")
    assert len(case.plan().launches) == 4
    run(case, "tiles")


@pytest.mark.parametrize(("lines", "counter"), [(1, "tickets"), (17, "counters")])
def test_a_wait_that_runs_out_ends_in_nan(lines, counter):
    """The first ticket is gone before the launch, so the first unknowns never come."""

    def steal(address):
        ctypes.c_uint32.from_address(address).value += 1

    case = Case("solve_triangular", 1, 140, lines)
    plan = case.plan()
    first, last = plan.launches[0], case.plan(debug=(("POLL_LIMIT", 50),)).launches[1]
    launches = (first, HostCall(steal, {counter: last.arguments[counter]}), replace(last, blocks=1))
    assert emulate(replace(plan, launches=launches), *case.inputs(), blank=0)[0, 128:].isnan().all()


@pytest.mark.parametrize("narrow", [0, 1])
def test_terms_of_one_sign_leave_no_bias(narrow):
    """The unknowns grow 50 times from first to last, and so would a share that every sum loses."""
    n, generator = 256, torch.Generator().manual_seed(0)
    triangle = torch.eye(n) - (torch.rand(1, n, n, generator=generator) * 8 / n).tril(-1)
    sides, case = torch.rand(1, n, 17, generator=generator), Case("solve_triangular", 1, n, 17)
    shares = emulate(case.plan(B200, narrow=narrow), triangle, sides) / case.by_torch(triangle.double(), sides.double())
    assert abs(shares[0, 200:].mean() - 1) < 2**-24


@pytest.mark.parametrize("n", [100, 256])
def test_small_integers_come_out_exact(n):
    generator = torch.Generator().manual_seed(n)
    unknowns = torch.randint(-99, 100, (2, n, 17), generator=generator).float()
    triangles = torch.stack([torch.ones(n, n).tril(), torch.eye(n) * 4])
    assert torch.equal(
        emulate(Case("solve_triangular", 2, n, 17).plan(B200), triangles, triangles @ unknowns), unknowns
    )
