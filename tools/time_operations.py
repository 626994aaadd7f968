"""Times the factorization, the solves, the inverse and the backward pass against torch's quickest way to do each."""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "src")]

import fastchol  # noqa: E402
from fastchol.tuning.outputs import check_outputs  # noqa: E402
from fastchol.tuning.timing import RANKED_SHAPES, ROUND_BYTES, gpu_products, normal  # noqa: E402
from layout import markdown, number  # noqa: E402

SHAPES = (*RANKED_SHAPES[:-1], (1_000_000, 3), (1_000_000, 6), (500_000, 12))
LOOP_UP_TO = 16  # matrices; a Python loop over more is never quickest
ROUND_US = 4000  # short calls are repeated to fill a round, each on a copy of the inputs
MOST_CALLS = 16
ROUNDS_US = 10_000  # rounds go on for this long, or until there are `MOST_ROUNDS`
MOST_ROUNDS = 5
CLEARLY_SLOWER = 1.3
SHORT_US = 1000  # for a factorization
SETUP_US = 20_000  # what a first call may spend on allocations and on loading a library's kernels
LONG_US, LONG_FROM = 100_000, 10_000  # one run is enough of a call this long at an n this large

Row = dict[str, Any]
Call = Callable[[], Any]
Way = Callable[..., Call]  # prepares a call for these inputs, outside the timing


def direct(function: Callable[..., Any]) -> Way:
    return lambda *inputs: lambda: function(*inputs)


def in_a_loop(way: Way) -> Way:
    def prepare(*inputs: Tensor) -> Call:
        calls = [way(*members) for members in zip(*inputs, strict=True)]
        return lambda: [call() for call in calls]

    return prepare


def backward(cholesky_ex: Callable[[Tensor], Any]) -> Way:
    def prepare(A: Tensor, gradient: Tensor) -> Call:
        leaf = A.detach().requires_grad_()
        factor = cholesky_ex(leaf).L
        return lambda: torch.autograd.grad(factor, leaf, gradient, retain_graph=True)[0]

    return prepare


def forward_sweep(L: Tensor, B: Tensor) -> Any:
    return torch.linalg.solve_triangular(L, B, upper=False)


def both_sweeps(L: Tensor, B: Tensor) -> Any:
    return torch.linalg.solve_triangular(L.mT, forward_sweep(L, B), upper=True)


def identity(L: Tensor) -> Tensor:
    return torch.eye(L.shape[-1], dtype=L.dtype, device=L.device)


def inverse_by_product(L: Tensor) -> Any:
    inverse = forward_sweep(L, identity(L))
    return inverse.mT @ inverse


class Contest(NamedTuple):
    """One operation. `inputs` has a letter for each: the matrices A, their factors L, a column b or a square B."""

    inputs: str
    ours: Way
    torchs: Mapping[str, Way]  # the likeliest to win first


CONTESTS = {
    "factor": Contest(
        "A",
        direct(lambda A: fastchol.cholesky_ex(A).L),
        {"cholesky_ex": direct(lambda A: torch.linalg.cholesky_ex(A).L)},
    ),
    "solve_1": Contest(
        "Lb",
        direct(lambda L, b: fastchol.cholesky_solve(b, L)),
        {"two sweeps": direct(both_sweeps), "cholesky_solve": direct(lambda L, b: torch.cholesky_solve(b, L))},
    ),
    "triangular_n": Contest(
        "LB",
        direct(lambda L, B: fastchol.solve_triangular(L, B, upper=False)),
        {"solve_triangular": direct(forward_sweep)},
    ),
    "inverse": Contest(
        "L",
        direct(fastchol.cholesky_inverse),
        {
            "two sweeps": direct(lambda L: both_sweeps(L, identity(L))),
            "sweep and product": direct(inverse_by_product),
            "cholesky_inverse": direct(torch.cholesky_inverse),
        },
    ),
    "backward": Contest("AB", backward(fastchol.cholesky_ex), {"autograd": backward(torch.linalg.cholesky_ex)}),
}


def by_columns(way: Way) -> Way:
    return lambda A: way(A.mT)  # it is symmetric


# Torch's own function, under `patch()`, writes the factor by columns.
LAYOUTS = {
    "`upper=True`": direct(lambda A: fastchol.cholesky_ex(A, upper=True).L),
    "column-major in": by_columns(CONTESTS["factor"].ours),
    "column-major out, under `patch()`": CONTESTS["factor"].torchs["cholesky_ex"],
    "column-major in and out, under `patch()`": by_columns(CONTESTS["factor"].torchs["cholesky_ex"]),
}


def time_layouts(tensors: Mapping[str, Tensor]) -> dict[str, Row]:
    rows = {}
    with fastchol.patch():
        for name, way in LAYOUTS.items():
            us, factor = time_way(way, [tensors["A"]], always_twice=True)
            rows[name] = {"us": round(us, 1), "agrees": agree(factor.mT if "upper" in name else factor, tensors["L"])}
    return rows


def agree(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).norm() <= 1000 * torch.finfo(ours.dtype).eps * theirs.norm())


def make_inputs(batch: int, n: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """A is XXᵀ/n + I, so that two results can be compared closely."""
    square = normal(n, batch, n, n)
    with gpu_products("tf32"):
        gram = square @ square.mT if n > 16 else (square[:, :, None] * square[:, None]).sum(-1)
    A = (gram + gram.mT).div_(2 * n).to(dtype)
    A.diagonal(0, 1, 2).add_(1)
    return {"A": A, "L": fastchol.cholesky_ex(A).L, "B": square.to(dtype), "b": normal(n + 1, batch, n, 1).to(dtype)}


def time_round(calls: Sequence[Call]) -> tuple[float, Any]:
    """Microseconds for each call, from a cold L2 cache, and the first one's result. Host time counts."""
    torch.cuda.synchronize()
    torch.empty(ROUND_BYTES // 8, dtype=torch.int64, device="cuda").fill_(1)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    results = [call() for call in calls]
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / len(calls), results[0]


def time_way(
    way: Way, inputs: Sequence[Tensor], to_beat: float = math.inf, always_twice: bool = False
) -> tuple[float, Any]:
    """The best round's time for a call, and its result. A way that cannot beat that time is given up early."""
    calls = [way(*inputs)]
    best, result = time_round(calls)
    if best - SETUP_US > CLEARLY_SLOWER * to_beat or (
        best > LONG_US and inputs[0].shape[-1] > LONG_FROM and not always_twice
    ):
        return best, result
    best = min(best, time_round(calls)[0])
    if best > 2 * to_beat:
        return best, result
    count = min(MOST_CALLS, int(ROUND_US / best), ROUND_BYTES // sum(each.nbytes for each in inputs))
    calls += [way(*(each.clone() for each in inputs)) for _ in range(count - 1)]
    for _ in range(min(MOST_ROUNDS, int(ROUNDS_US / best / len(calls)))):
        best = min(best, time_round(calls)[0])
    return best, result


def loses_on_a_part(way: Way, inputs: Sequence[Tensor], to_beat: float) -> bool:
    """Whether the start of the batch alone takes longer. A way may loop inside torch, where nothing can stop it."""
    for count in (count for count in (128, 2048, 32768) if 2 * count <= len(inputs[0])):
        call = way(*(each[:count] for each in inputs))
        if all(time_round([call])[0] > CLEARLY_SLOWER * to_beat for _ in range(2)):
            return True
    return False


def race(contest: Contest, tensors: Mapping[str, Tensor]) -> Row:
    """Each library gets the factor in the layout that it makes itself."""
    inputs = [tensors[letter] for letter in contest.inputs]
    us, ours = time_way(contest.ours, inputs, always_twice=True)  # the first call may compile
    inputs = [tensors["L"].mT.contiguous().mT if letter == "L" else tensors[letter] for letter in contest.inputs]
    ways = dict(contest.torchs)
    if 1 < len(inputs[0]) <= LOOP_UP_TO:
        ways = {f"{name}, in a loop": in_a_loop(way) for name, way in ways.items()} | ways
    times: dict[str, float] = {}
    for name, way in ways.items():
        to_beat = min(times.values(), default=math.inf)
        if not (times and loses_on_a_part(way, inputs, to_beat)):
            times[name], theirs = time_way(way, inputs, to_beat)
    quickest = min(times, key=times.__getitem__)
    agrees = agree(ours, theirs)
    return {"us": round(us, 1), "torch_us": round(times[quickest], 1), "torch_way": quickest, "agrees": agrees}


def race_all(batch: int, n: int, dtype: torch.dtype) -> Row:
    tensors = make_inputs(batch, n, dtype)
    results = {name: race(contest, tensors) for name, contest in CONTESTS.items()}
    return {"batch": batch, "n": n, "layouts": time_layouts(tensors) if dtype == torch.float32 else {}} | results


def results_in(row: Row) -> list[Row]:
    return [*(row[name] for name in CONTESTS), *row["layouts"].values()]


def keep_best(row: Row, again: Row) -> None:
    """Of both libraries' times."""
    for result, other in zip(results_in(row), results_in(again), strict=True):
        if other.get("torch_us", math.inf) < result.get("torch_us", 0):
            result.update(torch_us=other["torch_us"], torch_way=other["torch_way"])
        result.update(us=min(result["us"], other["us"]), agrees=result["agrees"] and other["agrees"])


def warm_up(dtype: torch.dtype) -> None:
    """Lets torch load its libraries, so that no way is given up for a slow first call."""
    for batch, n in ((1, 600), (2, 600), (32, 32)):
        square = torch.eye(n, dtype=dtype, device="cuda").repeat(batch, 1, 1)
        for contest in CONTESTS.values():
            inputs = [square[..., :1] if letter == "b" else square for letter in contest.inputs]
            for way in contest.torchs.values():
                way(*inputs)()


def speed_up(rows: Sequence[Row], operation: str) -> float:
    return statistics.geometric_mean(row[operation]["torch_us"] / row[operation]["us"] for row in rows)


def parse_shapes(text: str) -> list[tuple[int, int]]:
    return [(int(batch), int(n)) for batch, n in (shape.split("x") for shape in text.split(","))]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float32", "float64"), default="float32")
    parser.add_argument("--shapes", type=parse_shapes, default=SHAPES, metavar="4096x32,1x8192")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args(argv)
    try:
        check_outputs([args.json] if args.json else [], [])
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        sys.exit("time_operations.py needs an NVIDIA GPU")
    dtype = getattr(torch, args.dtype)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.dtype}: our µs / torch's\n")
    print(markdown(["batch×n", *CONTESTS], []), flush=True)
    warm_up(dtype)
    rows = [race_all(batch, n, dtype) for batch, n in args.shapes]
    for row in rows:  # a busy host slows short calls for a second at a time, so those get a second turn
        if row["factor"]["us"] < SHORT_US:
            keep_best(row, race_all(row["batch"], row["n"], dtype))
        cells = (
            f"{number(each['us'])} / {number(each['torch_us'])}{'' if each['agrees'] else ', results differ'}"
            for each in results_in(row)[: len(CONTESTS)]
        )
        print(f"| {row['batch']}×{row['n']} | {' | '.join(cells)} |", flush=True)
    print(f"| speed-up | {' | '.join(f'{speed_up(rows, name):.1f}×' for name in CONTESTS)} |")
    passed = all(each["agrees"] for row in rows for each in results_in(row))
    if args.json:
        args.json.write_text(json.dumps({"passed": passed, "rows": rows}), encoding="utf-8")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
