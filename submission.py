#!POPCORN leaderboard cholesky
#!POPCORN gpu B200
"""fastchol: batched Cholesky factorization for GPU MODE's `cholesky` leaderboard.

Generated from src/fastchol by tools/bundle.py. Edit those sources, not this file.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import json
import math
import os
import re
import shutil
import struct
import subprocess
import tempfile
import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from itertools import accumulate, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import torch


# ======================================================================================================================
# fastchol.routes.table
#
# The route table's format. It imports only the standard library, so that the bundler can load it without torch.
# ======================================================================================================================

TABLE_VERSION = 1
ENGINE_NAMES = ("cuda", "triton", "mathdx", "cute")
TORCH = "torch"  # in place of an engine: the API leaves such problems to torch
FACTORIZATION = "cholesky"  # the operation of a problem, or of a rule, that names none

Span = tuple[int, int | None]  # both ends included; None leaves the top open


class TableError(ValueError):
    """A route table that cannot be used. The message names the file and the rule."""


@dataclass(frozen=True)
class Rule:
    """An engine and its options, for the problems that meet every condition. One that is left out always holds."""

    engine: str
    options: Mapping[str, int | str] = field(default_factory=dict)  # empty: the engine's default
    architecture: str | None = None
    dtype: str | None = None
    precision: str | None = None
    batch: Span = (1, None)
    n: Span = (1, None)
    note: str = ""
    operation: str = FACTORIZATION

    def covers(self, architecture: str, dtype: str, precision: str, batch: int, n: int) -> bool:
        """Whether such a problem of the rule's operation meets the conditions."""
        labels = ((self.architecture, architecture), (self.dtype, dtype), (self.precision, precision))
        return all(wanted in (None, actual) for wanted, actual in labels) and all(
            low <= size <= (high or size) for (low, high), size in ((self.batch, batch), (self.n, n))
        )


def _is_span(value: Any) -> bool:
    if not isinstance(value, list) or len(value) != 2:
        return False
    low, high = value
    return type(low) is int and low >= 1 and (high is None or (type(high) is int and high >= low))


_SPAN_FORM = "[lowest, highest] with 1 <= lowest <= highest, or [lowest, null]"
_RULE_KEYS: dict[str, tuple[Any, str]] = {  # a test for each key's value, and what it expects
    "operation": (lambda value: isinstance(value, str) and value.isidentifier(), 'a name, such as "cholesky"'),
    "architecture": (
        lambda value: isinstance(value, str) and re.fullmatch(r"sm_[0-9]{2,3}", value),
        'a compute capability with no suffix, such as "sm_90" or "sm_100"',
    ),
    "dtype": (lambda value: value in ("float32", "float64"), '"float32" or "float64"'),
    "precision": (lambda value: value in ("fast", "full"), '"fast" or "full"'),
    "batch": (_is_span, _SPAN_FORM),
    "n": (_is_span, _SPAN_FORM),
    "engine": (lambda value: value in (*ENGINE_NAMES, TORCH), f"one of {', '.join(ENGINE_NAMES)}, {TORCH}"),
    "options": (
        lambda value: isinstance(value, dict) and all(type(each) in (int, str) for each in value.values()),
        "an object of integers and strings",
    ),
    "note": (lambda value: isinstance(value, str), "a string"),
}


def _parse_rule(entry: Any, where: str) -> Rule:
    if not isinstance(entry, dict) or "engine" not in entry:
        raise TableError(f'{where}: expected an object with an "engine", got {json.dumps(entry)}')
    for key, value in entry.items():
        if key not in _RULE_KEYS:
            raise TableError(f"{where}: unknown key {key!r}: expected one of {', '.join(_RULE_KEYS)}")
        accepts, expected = _RULE_KEYS[key]
        if not accepts(value):
            raise TableError(f"{where}: {key} must be {expected}, got {json.dumps(value)}")
    if entry["engine"] == TORCH and entry.get("options"):
        raise TableError(f"{where}: {TORCH} has no options")
    entry.update({key: tuple(entry[key]) for key in ("batch", "n") if key in entry})
    return Rule(**entry)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice")
    return dict(pairs)


def parse_table(text: str, origin: str) -> tuple[Rule, ...]:
    """The rules of a table, in order. One bad rule refuses the whole table; `origin` names it in the error."""
    try:
        table = json.loads(text.removeprefix("\ufeff"), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise TableError(f"{origin} is not valid JSON: {error}") from error
    if not isinstance(table, dict) or type(table.get("format_version")) is not int:
        raise TableError(f'{origin} is not a route table: expected an object with an integer "format_version"')
    if table["format_version"] != TABLE_VERSION:
        raise TableError(
            f"{origin} has format version {table['format_version']}, and this release reads version {TABLE_VERSION}: "
            "upgrade fastchol, or tune again"
        )
    if unknown := sorted(table.keys() - {"format_version", "note", "rules"}):
        raise TableError(f"{origin}: unknown key {unknown[0]!r}: expected format_version, note or rules")
    if not isinstance(table.get("rules"), list):
        raise TableError(f'{origin}: expected a list under "rules"')
    return tuple(_parse_rule(entry, f"{origin}, rule {number}") for number, entry in enumerate(table["rules"], 1))


def read_table(path: Path) -> tuple[Rule, ...]:
    """The rules in a file."""
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise TableError(f"cannot read the route table {path} as UTF-8 text: {error}") from error
    return parse_table(text, str(path))


def format_table(rules: Sequence[Rule], note: str = "") -> str:
    """The text of a table, one rule a line."""
    blank = vars(Rule(""))
    entries = ({key: vars(rule)[key] for key in _RULE_KEYS if vars(rule)[key] != blank[key]} for rule in rules)
    lines = ",".join(f"\n  {json.dumps(entry)}" for entry in entries)
    return f'{{\n "format_version": {TABLE_VERSION},\n "note": {json.dumps(note)},\n "rules": [{lines}\n ]\n}}\n'


# ======================================================================================================================
# fastchol.runtime.plan
#
# What an engine hands to the runtime: plain data that needs no GPU to build or inspect.
# ======================================================================================================================

@dataclass(frozen=True)
class Card:
    """The facts about a GPU that a plan may depend on."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for

    @property
    def architecture(self) -> str:
        """The compiler's name for it, with the card-specific instructions where it has any that we use."""
        major, minor = self.capability
        return f"sm_{major}{minor}" + ("a" if self.capability in ((9, 0), (10, 0), (10, 3)) else "")

    @property
    def is_like_b200(self) -> bool:
        """Whether it is a B200 or a B300, which has the same multiprocessors as far as our kernels can tell."""
        return self.capability in ((10, 0), (10, 3))


class Kernel(Protocol):
    """Anything hashable that compiles to a cubin."""

    @property
    def entry(self) -> str:
        """The function's name in the cubin."""

    def build(self, architecture: str) -> bytes:
        """The cubin, from the on-disk cache if it is there. Needs no GPU; raises `BuildError`."""


@dataclass(frozen=True)
class Layout:
    """A densely packed batch of matrices, vectors or numbers: one input or output of a plan."""

    batch: int
    shape: tuple[int, ...]  # of one member of the batch
    dtype: str
    column_major: bool = False  # of each matrix

    def sizes_and_strides(self, batch_shape: Sequence[int] | None = None) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of such a tensor, whose batch has one dimension unless `batch_shape` says otherwise."""
        sizes = (*((self.batch,) if batch_shape is None else batch_shape), *self.shape)
        strides = [math.prod(sizes[dimension + 1 :]) for dimension in range(len(sizes))]
        if self.column_major:
            strides[-2:] = 1, sizes[-2]
        return sizes, tuple(strides)


class Buffer(Enum):
    """The memory that a launch can point to."""

    INPUT = 0
    OUTPUT = 1
    WORKSPACE = 2  # allocated for each call, with any contents
    CONTROL = 3  # zero before a call, and the plan leaves it so


@dataclass(frozen=True)
class Address:
    """A kernel argument that is known only at call time."""

    buffer: Buffer
    offset: int = 0  # in bytes
    index: int = 0  # which of the plan's inputs, or of its outputs


Argument = int | float | Address

# A plan's first input and its first output.
INPUT: Argument = Address(Buffer.INPUT)
OUTPUT: Argument = Address(Buffer.OUTPUT)


@dataclass(frozen=True)
class Launch:
    """One kernel launch. The arguments have the kernel's names and order, and 64 bits each: a float is a `double`."""

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    arguments: Mapping[str, Argument]


@dataclass(frozen=True)
class Plan:
    """Launches that run one after the other, and the memory that they need."""

    name: str
    launches: tuple[Launch, ...]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    workspace_bytes: int = 0
    control_words: int = 0

    def slot(self, address: Address) -> int:
        """Where its buffer comes in a call's list: the inputs, the outputs, the workspace, the control words."""
        counts = (len(self.inputs), len(self.outputs), 1, 1)
        if not 0 <= address.index < counts[address.buffer.value]:
            raise IndexError(f"the plan {self.name} has no {address.buffer.name.lower()} {address.index}")
        return sum(counts[: address.buffer.value]) + address.index


# ======================================================================================================================
# fastchol.engines.base
#
# The interface between dispatch and the engines.
# ======================================================================================================================

Options = Mapping[str, int | str]  # an engine's own choices, as a route table stores them


@dataclass(frozen=True)
class Problem:
    """All that a plan may know about a call. The factorization reads the lower triangles of contiguous matrices."""

    batch: int
    n: int
    dtype: str = "float32"
    precision: str = "full"  # "fast" allows guarded single fp16 products; it never requires them
    aligned: bool = True  # every input starts on 16 bytes
    portable: bool = False  # use no instruction that Hopper alone has
    operation: str = FACTORIZATION
    right_hand_sides: int = 0  # for each matrix, in a solve
    flags: tuple[Any, ...] = ()  # the operation's own named tuple of hashable values, or empty for its defaults

    @property
    def matrices(self) -> Layout:
        """The batch of n×n matrices, row-major."""
        return Layout(self.batch, (self.n, self.n), self.dtype)

    @property
    def entry_bytes(self) -> int:
        """Of float32 or float64."""
        return 8 if self.dtype == "float64" else 4

    @property
    def rows_aligned(self) -> bool:
        """Whether every row starts on 16 bytes."""
        return self.aligned and self.n * self.entry_bytes % 16 == 0


class Engine(Protocol):
    """A source of plans for one operation. It imports its compiler only when a kernel is built."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first; none if the engine cannot solve the problem on this card."""

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """Launches that write every entry of the outputs. In a factor, a failed pivot's entry is not finite."""


# ======================================================================================================================
# fastchol.engines.configuration
#
# A kernel family's choices, typed, and their translation to and from a rule's options.
# ======================================================================================================================

@dataclass(frozen=True)
class Configuration:
    """Each field is an option: a `bool`, which a rule gives as 0 or 1, or an `Annotated[int, range(...)]`."""

    family: ClassVar[str]

    def options(self) -> Options:
        """As a route table stores it."""
        return {"family": self.family, **{each.name: int(getattr(self, each.name)) for each in fields(self)}}

    def changed_by(self, options: Options) -> Self:
        """A copy with these options. The `ValueError` for one that is unknown or out of range names its key."""
        kinds: dict[str, Any] = {each.name: each.type for each in fields(self)}
        changes: dict[str, Any] = {}
        for key, value in options.items():
            if key == "family":
                continue
            if key not in kinds:
                raise ValueError(f"unknown option {key!r}: the family {self.family} has {', '.join(kinds) or 'none'}")
            allowed = range(2) if kinds[key] is bool else kinds[key].__metadata__[0]
            if not isinstance(value, int) or value not in allowed:
                kind = f"a multiple of {allowed.step}" if allowed.step > 1 else "an integer"
                raise ValueError(f"option {key!r} must be {kind} from {allowed[0]} to {allowed[-1]}, got {value!r}")
            changes[key] = bool(value) if kinds[key] is bool else value
        return replace(self, **changes)


_Chosen = TypeVar("_Chosen", bound=Configuration)


def configure(options: Options, *defaults: _Chosen) -> _Chosen:
    """The configuration that a rule asks for, given the default one of each family that can serve the problem."""
    for default in defaults:
        if default.family == options.get("family"):
            return default.changed_by(options)
    families = " or ".join(default.family for default in defaults)
    raise ValueError(f"option 'family' must be {families} for this problem and card, got {options.get('family')!r}")


# ======================================================================================================================
# fastchol.engines.cuda.cholesky.flags
#
# What the API may ask of the CUDA engine's factorization beyond a row-major factor. Any of it means full precision.
# ======================================================================================================================

class FactorFlags(NamedTuple):
    """Either way round, it is the lower triangle that is read, and the lower factor that is written."""

    info: bool = False  # a second output has LAPACK's `info`, as int32
    reads_columns: bool = False  # the input is column-major
    writes_columns: bool = False
    in_place: bool = False  # the output may be the input; a plan may then take a copy of the diagonals as second input

    @staticmethod
    def of(problem: Problem) -> "FactorFlags":
        """Another operation that builds on the factorization has flags of its own, which mean nothing here."""
        return problem.flags if isinstance(problem.flags, FactorFlags) else FactorFlags()

    def defines(self) -> dict[str, int]:
        """The macros that every kernel family reads."""
        return {"INFO": self.info, "READS_COLUMNS": self.reads_columns, "WRITES_COLUMNS": self.writes_columns}

    def arguments(self) -> dict[str, Argument]:
        """The first three of every kernel family."""
        return {"input": INPUT, "output": OUTPUT, "info": Address(Buffer.OUTPUT, index=1) if self.info else OUTPUT}

    def layouts(self, problem: Problem) -> tuple[tuple[Layout, ...], tuple[Layout, ...]]:
        """A plan's inputs and outputs."""
        given, factors = (
            replace(problem.matrices, column_major=way) for way in (self.reads_columns, self.writes_columns)
        )
        return (given,), (factors, Layout(problem.batch, (), "int32"))[: 1 + self.info]


# ======================================================================================================================
# fastchol.engines.cuda.includes
#
# Follows `#include` lines. It imports only the standard library, so that the bundler can load it without torch.
# ======================================================================================================================

def with_includes(name: str, sources: Mapping[str, str]) -> dict[str, str]:
    """That source and all that it includes, directly or not, and under any `#if`."""
    found = {name: sources[name]}
    pending = [name]
    for includer in pending:
        for quoted, other in re.findall(r'^[ \t]*#[ \t]*include\b[ \t]*(?:"(.*?)"|(.*))', found[includer], re.M):
            if quoted not in sources:
                raise LookupError(f"{includer} includes {quoted or other}: expected a source's full name, in quotes")
            if quoted not in found:
                found[quoted] = sources[quoted]
                pending.append(quoted)
    return found


# ======================================================================================================================
# fastchol.engines.cuda.sources
#
# The CUDA source files, by name.
# ======================================================================================================================

CUDA_SOURCES: dict[str, str] = {
    "cholesky/abreast.cuh": r"""// A task of two tiles side by side, in fast precision with wgmma. It reads its row's operands once for both, and the
// row waits for a hand-off only after every second column.
//
// Its products start from zero, while the first tile loads. That tile is then solved, and updates the second straight
// from the workers' registers. The two count as one strip of sixteen steps, with a report for every other step.

// A diagonal tile comes in two stages, which part at this step.
constexpr int PARTING_STEP = 3;

// For the loader: the updates, and then in two stages each, a diagonal tile, the tile below it, and the next diagonal
// one.
template <class Cursor>
DEVICE void load_abreast(const Turn& turn, Cursor& cursor, Watch& watch) {
  using Stage = typename Cursor::Stage;
  constexpr int DEPTH = SlabsAbreast::DEPTH;
  const int column = turn.task.column, lane = lane_index();
  const u32 end = TILE_STEPS * column;
  const OperandRow own = turn.operands(turn.task.row), right[2] = {turn.operands(column), turn.operands(column + 1)};
  watch.follow(&turn.state(lane < 2 ? column + lane : turn.task.row).steps);
  cursor.template fill<DEPTH>(watch, 0, end, [&](u32 step, Stage& stage, PhaseBarrier& filled) {
    SlabsAbreast& slabs = reinterpret_cast<SlabsAbreast&>(stage);
    bulk_copy(slabs.left, own.slabs(step), sizeof(slabs.left), filled);
    each<2 * DEPTH>(
        [&](int i) { bulk_copy(&slabs.right[i / 2][i % 2], right[i % 2].slabs(step) + i / 2, sizeof(Step), filled); });
    return u32(sizeof(slabs));
  });

  constexpr u32 EARLY = slots_before_step(PARTING_STEP) * sizeof(Slot);
  constexpr u32 LATE = slots_before_step(TILE_STEPS) * sizeof(Slot) - EARLY, HALF = TILE_STEPS / 2;
  static_assert(!Variant::abreast || (EARLY <= sizeof(Stage) && LATE <= EARLY));
  const u32 seen_of_second = watch.seen_by(1);
  watch.follow(&turn.state(column).steps, watch.seen_by(0));
  const char* from = reinterpret_cast<const char*>(right[0].diagonal_step(0));
#pragma unroll 1
  for (int i = 0; i < 6; ++i) {
    // The second row's diagonal tile follows its last slab.
    if (i == 2) {
      watch.follow(&turn.state(column + 1).steps, seen_of_second);
      from = reinterpret_cast<const char*>(right[1].slabs(end));
    }
    const bool slabs = i / 2 == 1;
    const u32 bytes = slabs ? HALF * sizeof(Step) : i % 2 ? LATE : EARLY;
    const u32 needed = end + TILE_STEPS * (i / 4) + (i % 2 ? TILE_STEPS : slabs ? HALF : PARTING_STEP);
    cursor.fill(watch, needed - 1, needed, [&](u32, Stage& stage, PhaseBarrier& filled) {
      bulk_copy(&stage, from, bytes, filled);
      return bytes;
    });
    from += bytes;
  }
}

// Solves the eight steps from `first` on. Each is settled while the next is solved.
template <class Numerics, class Cursor>
DEVICE void solve_in_place(const Turn& turn, Entries (&b)[TILE_STEPS], Rounded (&x)[TILE_STEPS][1], int first,
                           const TileStrip& strip, Tally<Numerics>& tally, int warp, Cursor& cursor) {
  Step* slabs = turn.operands(turn.task.row).slabs(TILE_STEPS * turn.task.column + first);
  const Slot* step = nullptr;
  const auto settle = [&](int p) {
    each<TILE_STEPS>([&](int q) {
      if (q > p) b[q] = Numerics::updated(b[q], x[p][0], load<Rounded>(step[slot_of_strip(p, q)]));
    });
    slabs[p].publish(warp, Numerics::flipped(x[p][0]));
    if (p % 2) turn.report((first + p) / 2), stamp(turn, STEP + (first + p) / 2, warp == 0);
    const Entries residual = Numerics::residual(b[p], x[p][0], load<Precise>(step[PIVOT_FRAGMENT]));
    tally.template add<1>(turn, first + p, {residual}, {strip});
    strip.store(first + p, Numerics::value(x[p][0]), true);
  };
  each<TILE_STEPS>([&](int p) {
    const Slot* next = p == 0 || p == PARTING_STEP ? cursor.take().slots : step + slots_in_step(p - 1);
    const Precise inverse = Numerics::load_near_diagonal(next[INVERSE]);
    if (p > 0) settle(p - 1);
    step = next;
    Numerics::solve({b[p]}, inverse, step[INVERSE], x[p]);
    if (p == PARTING_STEP) cursor.release(1);
  });
  settle(TILE_STEPS - 1);
  cursor.release();
}

// A template, so that only the variants which have such tasks compile it.
template <class Numerics, class Product, class Cursor>
DEVICE void work_abreast(const Turn& turn, Cursor& cursor, int warp) {
  if constexpr (Variant::abreast) {
    const Briefing& briefing = turn.briefing();
    const int top = TILE * turn.task.row + 16 * warp, left = TILE * turn.task.column;
    TileStrip strip = turn.strip_at(top, left);
    Entries b[TILE_STEPS], sums[2][TILE_STEPS] = {};
    const auto load_tile = [&](int first) {
      each<TILE_STEPS>([&](int q) { strip.load(b[q], first + q, turn.args.input + turn.offset<false>(top, left)); });
    };
    load_tile(0);
    turn.report(LOADS_ISSUED);
    stamp(turn, LOADED, warp == 0);
    Product::subtract_abreast(sums, cursor, TILE_STEPS * turn.task.column, warp);
    turn.wait(turn.mailbox().briefed);
    // Adding zero parts these from the first tile's. Otherwise the assembler runs every wgmma of the kernel in turn.
    each<TILE_STEPS>([&](int q) { sums[1][q] = sums[1][q] + Entries{}; });
    stamp(turn, ACCUMULATED, warp == 0);

    Tally<Numerics> tally;
#pragma unroll 1
    for (int first = 0;; first += TILE_STEPS) {
      strip.scale(b, briefing.row_scales + 16 * warp, briefing.column_scales + 16 * first);
      each<TILE_STEPS>([&](int q) { b[q] = b[q] + sums[0][q]; });
      Rounded solved[TILE_STEPS][1];
      solve_in_place(turn, b, solved, first, strip, tally, warp, cursor);
      if (first > 0) break;
      load_tile(TILE_STEPS);
      Product::subtract_held(sums[1], solved, cursor);
      each<TILE_STEPS>([&](int q) { sums[0][q] = sums[1][q]; });
    }
    tally.hand_in(turn, warp);
  }
}
""",
    "cholesky/arguments.cuh": r"""// The arguments of a dataflow launch.
#pragma once
#include "cholesky/protocol.cuh"
#include "tile/fragment.cuh"

using Real = Either<DOUBLE, double, float>;

enum Passes { FIRST_PASS = 1, SECOND_PASS, BOTH_PASSES };

struct Arguments {
  const Real* input;
  Real* output;
  int* info;
  const Real* diagonals;  // in place only: a copy of the input's, which tasks still need when it has been overwritten
  char* operands;         // see operands.cuh
  u32* redo_list;
  char* notes;  // for each row of tiles: fast precision's ledger (guard.cuh), or full precision's LowSquares
  Control* control;
  char* planes;         // panels only: the factor's rows as scaled fp16, in one square plane for each part
  const char* updated;  // eight bits only: what the update has made of the panel, from its first row on (see loose.py)
  const Real* shifts;   // shifted builds only: one for each matrix
  u64* stamps;          // debug builds only
  u64 batch, n;
  u64 group;                    // how many matrices take turns in the ticket order
  u64 band;                     // how many columns of tiles go down the matrix together
  u64 calm;                     // from this column of tiles on the chain sets the pace, and every single tile hurries
  u64 paired;                   // only bands that start before this column have tasks of two tiles
  u64 late, writers;            // the zeros of so many columns of tiles are left to so many idle blocks (zeros.cuh)
  u64 discarded;                // how many matrices, from the first on, take their operands out of L2 when they finish
  u64 first, end;               // the launch's columns of tiles
  u64 tickets, second_tickets;  // for one matrix
  u64 passes;                   // of a joined build, the Passes to run

  DEVICE int tiles() const { return (u32(n) + TILE - 1) / TILE; }
};
""",
    "cholesky/auditor.cuh": r"""// The auditor warp enters each task's residual in the guard's ledger. See guard.cuh.

constexpr int SAMPLED_ENTRIES = 1024;
constexpr float LEAST_NORM = 0x1p-115f;  // below this, underflow in float32 takes a real share of the tolerance

// The row of A to measure: the last, since the lower triangle has all of it side by side, unless one of the task's
// columns has a far larger diagonal entry.
DEVICE int row_to_sample(const Turn& turn) {
  const int last = int(turn.args.n) - 1;
  const float last_scale = Numerics::scale_for(turn.given(last, last));
  u32 least = ~0u;  // a power of two leaves its low bits free for the column
  each<4>([&](int i) {
    const int at = 32 * i + lane_index(), column = min(TILE * turn.task.column + at, last);
    const float scale =
        resumed(turn.args) ? Numerics::scale_for(turn.given(column, column)) : turn.briefing().column_scales[at];
    least = min(least, __float_as_uint(scale) | at);
  });
  least = __reduce_min_sync(ALL_LANES, least);
  return 3 * __uint_as_float(least) < last_scale ? TILE * turn.task.column + least % TILE : last;
}

// Any sum of magnitudes in one row of A is a lower bound on its 1-norm.
DEVICE float sampled_norm(const Turn& turn) {
  const int n = turn.args.n, row = row_to_sample(turn);
  const int first = max(0, min(row - SAMPLED_ENTRIES / 2, n - SAMPLED_ENTRIES)), end = min(n, first + SAMPLED_ENTRIES);
  float sum = 0;
#pragma unroll 1
  for (int start = first; start < end; start += 256)
    each<8>([&](int i) {
      const int column = start + 32 * i + lane_index(), inside = min(column, end - 1);
      const float entry = turn.given(max(row, inside), min(row, inside));
      sum += column < end ? fabs(entry) : 0;
    });
  return fminf(sum_over_lanes<1, 16>(sum), 0x1p127f);
}

DEVICE void run_auditor(Turn turn) {
  const Task& task = turn.task;
  for (; turn.receive(); turn.vacate()) {
    const Briefing& briefing = turn.briefing();
    turn.wait(turn.mailbox().briefed);
    // In the tallies' units, the task's largest diagonal entry is at least 2^28, unless it is denormal.
    const float sampled = sampled_norm(turn), scale = briefing.least_scale;
    const float norm = fmaxf(sampled * scale * scale, 0x1p28f), tolerance = 20 * 0x1p-23f * u32(turn.args.n) * norm;
    const float per_unit = WHOLE_TOLERANCE / tolerance;
    const bool underflows = norm < LEAST_NORM * scale * scale;

    turn.wait(turn.briefing().tallied);
    float row = 0, column = 0;
    each<WORKERS>([&](int warp) { row = fmaxf(row, briefing.tallies[warp].x), column += briefing.tallies[warp].y; });
    // The first lanes charge the task's columns of tiles, and the next its rows.
    const int lane = lane_index(), columns = 1 + task.abreast();
    const float tally = task.diagonal() ? row + column : lane < columns ? column : row;
    u32 charge = underflows ? WHOLE_TOLERANCE : u32(ceilf(fminf(tally * per_unit, WHOLE_TOLERANCE)));
    if (task.diagonal()) charge -= min(charge, DIAGONAL_ALLOWANCE);
    if (charge > 0 && lane <= (task.diagonal() ? 0 : task.tiles)) {
      u32* word = ledger_of(turn) + (lane < columns ? task.column + lane : task.row + lane - columns);
      if (atomicAdd(word, charge) + charge > LEDGER_LIMIT) turn.ask_for_redo();
    }
  }
}
""",
    "cholesky/block.cu": r"""// n <= 16 * STRIPS <= 128. One block factors one matrix as a single diagonal tile, a warp for every 16 rows.
//
// Compile-time parameters: DOUBLE, STRIPS, OR_FEWER (n may need fewer strips), RESIDENT (blocks to fit on a
// multiprocessor), GATHER (see below), ALIGNED (rows start on 16 bytes), SHARED_BYTES, and those of flags.py.
#include "numerics/doubles.cuh"
#include "numerics/halves.cuh"
#include "tile/diagonal.cuh"
#include "tile/strip.cuh"

using Numerics = Either<DOUBLE, DoubleNumerics, FullNumerics<true>>;
using Real = Numerics::Real;
using MatrixStrip = Strip<Real, ALIGNED, READS_COLUMNS, WRITES_COLUMNS>;

// Zeros hold up the loads, unless they are few. Written last, they take a few registers.
constexpr bool ZEROS_LAST = STRIPS > 3;

struct Shared {
  DiagonalScratch<Numerics, STRIPS> diagonal;
  MatrixStrip::Sorter sorters[STRIPS];
  alignas(16) Real scales[16 * STRIPS];
  // Ragged stores cost a read of each sector that they cut, so with GATHER a strip collects here and leaves as one run.
  alignas(16) Real gathered[STRIPS][16 * 16 * STRIPS + PIECE<Real>];
};
static_assert(sizeof(Shared) - !GATHER * sizeof(Shared::gathered) <= SHARED_BYTES);

struct Arguments {
  const Real* input;
  Real* output;
  int* info;
  u64 n, multiprocessors;
};

// How many entries an address lies past a multiple of 16 bytes.
DEVICE int misalignment(const Real* address) { return reinterpret_cast<u64>(address) / sizeof(Real) % PIECE<Real>; }

// Copies entries between two addresses of equal misalignment.
DEVICE void copy_run(Real* to, const Real* from, int count) {
  constexpr int WIDTH = PIECE<Real>;
  const int lane = lane_index(), head = min(count, -misalignment(to) & WIDTH - 1), tail = (count - head) % WIDTH;
  if (lane < head) to[lane] = from[lane];
  for (int at = head + WIDTH * lane; at < count - tail; at += 32 * WIDTH)
    store_once_if(true, to + at, piece_at(from + at));
  if (lane < tail) to[count - 1 - lane] = from[count - 1 - lane];
}

extern "C" __global__ void __launch_bounds__(32 * STRIPS, RESIDENT) cholesky_block(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  // Warps four apart share a scheduler. So the blocks of a multiprocessor number theirs from different ones, or they
  // would all eliminate on the same scheduler at the same time.
  constexpr bool TURNS = STRIPS % 4 == 0 && !OR_FEWER;
  const int warp = TURNS ? (warp_index() + 2 * (blockIdx.x / u32(args.multiprocessors))) % STRIPS : warp_index();
  const int n = args.n, top = 16 * warp, row = top + lane_index() % 16;
  const int warps = OR_FEWER ? (n + 15) / 16 : STRIPS;
  const Real* input = args.input + blockIdx.x * args.n * args.n;
  Real* output = args.output + blockIdx.x * args.n * args.n + place_of<WRITES_COLUMNS>(top, 0, n);
  Real* target = GATHER ? shared.gathered[warp] + misalignment(output) : output;
  const Real diagonal = row < n ? __ldg(input + row * (n + 1)) : Real(1);
  Fragment<Real> fragments[STRIPS];
  MatrixStrip strip(target, n, top, 0, shared.sorters);
  strip.load(fragments, input + place_of<READS_COLUMNS>(top, 0, n));
  if (!ZEROS_LAST) strip.store_zeros(warp + 1, warps);
  shared.diagonal.eliminations[warp].prepare();
  if (lane_index() < 16) shared.scales[row] = Numerics::scale_for(diagonal);
  __syncthreads();
  strip.scale(fragments, shared.scales + top, shared.scales);
  const auto keep = [&](int p, const Fragment<Real>& fragment, bool left) { strip.store(p, fragment, left); };
  factor_tile(fragments, {}, shared.diagonal, warp, warps, Keeper(keep));
  if (ZEROS_LAST) strip.store_zeros(warp + 1, warps);
  if (INFO && warp == warps - 1) {
    const int failure = shared.diagonal.first_failure(n);
    if (lane_index() == 0) args.info[blockIdx.x] = failure < n ? failure + 1 : 0;
  }
  if constexpr (GATHER) {
    __syncwarp();
    copy_run(output, target, min(16, n - top) * n);
  }
}
""",
    "cholesky/dataflow.cu": r"""// Any n and batch in one launch; the default for n > 256. Persistent blocks take 128x128 tiles by ticket, left-looking:
// a tile is read once, collects its updates in registers as their operands appear, and is written once.
//
// worker.cuh has the algorithm as the eight worker warps see it. The loader warp draws their tasks and brings their
// operands, the herald warp tells other blocks of their progress, and in fast precision the auditor warp judges the
// residual. variant.cuh lists the compile-time parameters.
//
// A JOINED build follows its fast pass with the redo of the flagged matrices, which saves an empty launch.
#include "cholesky/arguments.cuh"
#include "flow/mailbox.cuh"
#include "numerics/halves.cuh"
#include "numerics/row_squares.cuh"
#include "product/pairs.cuh"
#include "product/tensor_memory.cuh"
#include "product/warp.cuh"
#include "product/warpgroup.cuh"
#include "ptx/prefetch.cuh"
#include "tile/diagonal.cuh"
#include "tile/newton.cuh"
#include "tile/strip.cuh"

namespace first {
constexpr bool SECOND = false;
#include "cholesky/pass.cuh"
}  // namespace first

#if JOINED
namespace second {
constexpr bool SECOND = true;
#include "cholesky/pass.cuh"
}  // namespace second
static_assert(first::GIFT == second::GIFT);

// For every warp, once it has finished the first pass. Returns whether the second must follow.
DEVICE bool awaits_redo(const Arguments& args, int warp) {
  first::Shared& shared = first::memory_of_pass();
  barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
  if (warp == WORKERS) {
    const bool flagged = leave_and_await_verdict(args.control);
    if (lane_index() == 0) shared.flagged = flagged;
  }
  barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
  if (!__any_sync(ALL_LANES, shared.flagged)) return false;
  if (threadIdx.x == 0) {
    shared.ring.retire();
    for (auto& mailbox : shared.mailboxes) mailbox.retire(), mailbox.briefing.tallied.retire();
  }
  barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
  return true;
}
#endif

// The role is a parameter, since the two have different numbers of registers and must not share their code.
template <bool WORKER>
DEVICE void run_passes(const Arguments& args, u32 members, int warp) {
  if (!JOINED || args.passes & FIRST_PASS) first::run_role<WORKER>(args, members, warp);
#if JOINED
  if (args.passes == FIRST_PASS || (args.passes == BOTH_PASSES && !awaits_redo(args, warp))) return;
  members = load_relaxed(&args.control->redo_count);
  second::set_up(args, warp);
  second::run_role<WORKER>(args, members, warp);
#endif
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1) cholesky_dataflow(const Arguments args) {
  const bool only_redo = JOINED ? args.passes == SECOND_PASS : REDO;
  const u32 members = only_redo ? args.control->redo_count : args.batch;
  if (members == 0) return;
  const int warp = warp_index();
  if (!JOINED || !only_redo) first::set_up(args, warp);
  take_role<first::GIFT>(
      warp, [&](int worker) INLINED { run_passes<true>(args, members, worker); },
      [&](int helper) INLINED { run_passes<false>(args, members, WORKERS + helper); });
}
""",
    "cholesky/early.cuh": r"""// The updates that a single tile in fast precision sums apart, while its entries are still on their way.

// With wgmma that gains only where the operands are resident.
template <class Product, int HEIGHT>
struct EarlyUpdates {
  static constexpr bool TAKEN = HEIGHT == 1 && (FAST_BY_LANES || Variant::resident);
  static constexpr bool IN_PAIRS = TAKEN && !Variant::resident;

  int steps;
  Entries sums[1][TILE_STEPS] = {};

  // With express a task is likely to wait for its last tile of operands, and nothing should follow those.
  DEVICE explicit EarlyUpdates(int of_all)
      : steps(!TAKEN             ? 0
              : Variant::express ? max(of_all - TILE_STEPS, 0)
                                 : of_all) {}

  // Whether `sum` takes the scratch of a diagonal tile, with which every worker must then have finished.
  DEVICE bool takes_scratch() const { return IN_PAIRS && steps > 0; }

  template <class Cursor>
  DEVICE void sum(Shared& shared, Cursor& cursor, bool symmetric, int warp) {
    if constexpr (IN_PAIRS) {
      if (steps == 0) return;
      shared.pairs.make(sums[0], cursor, steps, symmetric, warp);
      if (symmetric) barrier_sync(SUMS_TRADED, 32 * WORKERS);  // its factorization needs the scratch back
    } else if constexpr (TAKEN) {
      if (FAST_BY_LANES && symmetric && warp < WORKERS / 2)  // the rest of its strip is above the diagonal
        WarpProduct<Numerics>::subtract<TILE_STEPS / 2>(sums, cursor, steps, true, warp);
      else
        Product::subtract(sums, cursor, steps, symmetric, warp);
    }
  }

  DEVICE void add_to(Entries (&strip)[TILE_STEPS]) const {
    if (TAKEN) each<TILE_STEPS>([&](int q) { strip[q] = strip[q] + sums[0][q]; });
  }
};
""",
    "cholesky/express.cuh": r"""// The hand-offs on the pivot chain, from a diagonal tile to the tile below it and on to the next diagonal tile, skip
// the fence and the flag: their readers poll the data itself. So does every tile that is solved in a hurry.
//
// The writer first fills the place with a value that no result takes, and announces that the usual way. The reader's
// eight workers then poll one fragment each, and pass it to the others through an inbox in shared memory.

constexpr u32 UNWRITTEN = 0x7ffe7ffe;  // a NaN, but not one that conversion to fp16 and negation make

// Fast precision's solved steps come sooner than a poll returns, so a diagonal tile takes two at once.
constexpr int AT_ONCE = Variant::fast ? 2 : 1;

// Its two halves are used in turn.
union Inbox {
  Slot steps[2][MOST_SLOTS];                                     // of a diagonal tile
  StoredOperand<Rounded::PARTS> strips[2][AT_ONCE][TILE_STEPS];  // of the tile below it
};

// Marks the first PARTS parts of an operand, which lie `stride` bytes apart.
template <int PARTS>
DEVICE void mark_unwritten(void* operand, int stride = 32 * sizeof(uint4)) {
  each<PARTS>([&](int i) {
    reinterpret_cast<uint4*>(static_cast<char*>(operand) + i * stride)[lane_index()] = {UNWRITTEN, UNWRITTEN, UNWRITTEN,
                                                                                        UNWRITTEN};
  });
}

// Marks what this warp will publish of a diagonal tile.
DEVICE void mark_diagonal_results(const OperandRow& row, int warp) {
#pragma unroll 1
  for (int p = 0; p < warp; ++p) mark_unwritten<Rounded::PARTS>(row.diagonal_step(p) + slot_of_strip(p, warp));
  mark_unwritten<Precise::PARTS>(row.diagonal_step(warp) + INVERSE);
  mark_unwritten<Precise::PARTS>(row.diagonal_step(warp) + PIVOT_FRAGMENT);
}

// The same for the tile below it.
DEVICE void mark_solved_results(Step* slabs, int warp) {
  each<TILE_STEPS>([&](int p) { mark_unwritten<Rounded::PARTS>(slabs[p].words[0][warp], sizeof(Slab<1>)); });
}

// What a writer may publish. Any word can be half of a double, so one that equals the mark is changed in its last bit.
template <int PARTS>
DEVICE Operand<PARTS> unmistakable(Operand<PARTS> operand) {
  const auto mend = [](u32& word) { word ^= word == UNWRITTEN; };
  if constexpr (Variant::express && sizeof(Real) == 8)
    for (uint4& part : operand.parts) mend(part.x), mend(part.y), mend(part.z), mend(part.w);
  return operand;
}

template <int PARTS>
DEVICE bool unwritten(const Operand<PARTS>& operand) {
  bool any = false;
  each<PARTS>([&](int i) {
    const uint4& part = operand.parts[i];
    any = any || part.x == UNWRITTEN || part.y == UNWRITTEN || part.z == UNWRITTEN || part.w == UNWRITTEN;
  });
  return any;
}

// Repeats `fetch()` while `missing()` in any lane. If the polls run out, what was fetched reads as NaN.
template <class Missing, class Fetch>
DEVICE void poll(Missing missing, Fetch fetch) {
  dawdle();
#pragma unroll 1
  for (u32 polls = 0; __any_sync(ALL_LANES, missing()) && polls < POLL_LIMIT; ++polls) fetch();
}

// Subtracts the tile left of a diagonal tile, times its transpose, step by step as it is solved.
DEVICE void subtract_by_express(Entries (&fragments)[TILE_STEPS], Omitted& omitted, const Step* slabs, Inbox& inbox,
                                int warp) {
  Rounded held[AT_ONCE];
  each<AT_ONCE>([&](int i) { held[i] = slabs[i].peek(warp); });
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; p += AT_ONCE, slabs += AT_ONCE) {
    auto& shared = inbox.strips[p / AT_ONCE % 2];
    Rounded left[AT_ONCE];
    each<AT_ONCE>([&](int i) {
      const auto fetch_rest = [&] {
        each<AT_ONCE>([&](int k) {
          if (k >= i) held[k] = slabs[k].peek(warp);
        });
      };
      poll([&] { return unwritten(held[i]); }, fetch_rest);
      left[i] = Numerics::flipped(held[i]);
      store(shared[i][warp], Numerics::negated(left[i]));
      omitted.add(left[i]);
    });
    if (p + AT_ONCE < TILE_STEPS) {
      each<AT_ONCE>([&](int i) { held[i] = slabs[AT_ONCE + i].peek(warp); });
    } else if (warp == 0) {  // the chain goes on here, and needs no other strip
      barrier_arrive(EXPRESS_READY, 32 * WORKERS);
      each<AT_ONCE>(
          [&](int i) { fragments[0] = Numerics::updated(fragments[0], left[i], Numerics::negated(left[i])); });
      return;
    }
    barrier_sync(EXPRESS_READY, 32 * WORKERS);
#pragma unroll
    for (int q = 0; q < TILE_STEPS; ++q) {
      if (q % (4 / AT_ONCE / Rounded::PARTS) == 0 && q > warp) break;
      each<AT_ONCE>(
          [&](int i) { fragments[q] = Numerics::updated(fragments[q], left[i], load<Rounded>(shared[i][q])); });
    }
  }
}

// Reads the steps of a diagonal tile as it is factored, in place of the ring. Each warp fetches the slot of its own
// number, a step ahead. Only the first step has a ninth slot, which falls to warp 0.
struct ExpressSteps {
  const Slot* own;  // this warp's slot of the next step
  Inbox& inbox;
  int warp;
  Precise held = {};

  DEVICE ExpressSteps(const Slot* first, Inbox& inbox, int warp) : own(first + warp), inbox(inbox), warp(warp) {
    fetch();
    if (warp == 0) {
      Rounded ninth = peek<Rounded>(first[WORKERS]);
      poll([&] { return unwritten(ninth); }, [&] { ninth = peek<Rounded>(first[WORKERS]); });
      store(inbox.steps[0][WORKERS], ninth);
    }
  }

  DEVICE const Slot* take(int p) {
    Slot* slots = inbox.steps[p % 2];
    if (warp < slots_in_step(p)) {
      poll([&] { return unwritten(held); }, [&] { fetch(); });
      store(slots[warp], held);
    }
    own += slots_in_step(p);
    if (p + 1 < TILE_STEPS && warp < slots_in_step(p + 1)) fetch();
    barrier_sync(EXPRESS_READY, 32 * WORKERS);
    return slots;
  }

  DEVICE void release() {}

 private:
  DEVICE void fetch() {
    each<Precise::PARTS>([&](int i) {
      if (i < Rounded::PARTS || warp <= PIVOT_FRAGMENT) held.parts[i] = load_relaxed(own->parts[i] + lane_index());
    });
  }
};

// The same for a solve in a hurry, which has no use for the pivot fragment. Warp 0 fetches each step's inverse, and the
// others a fragment below the pivots.
struct HurriedSteps {
  int warp, place;
  const Slot* first;  // this warp's slot of the first step
  Inbox& inbox;
  Precise held = {};

  DEVICE HurriedSteps(const Slot* step, Inbox& inbox, int warp)
      : warp(warp), place(warp ? slot_of_strip(0, warp) : INVERSE), first(step + place), inbox(inbox) {
    fetch(0);
  }

  DEVICE const Slot* take(int p) {
    Slot* slots = inbox.steps[p % 2];
    if (p + warp < TILE_STEPS) {
      poll([&] { return unwritten(held); }, [&] { fetch(p); });
      slots[place].parts[0][lane_index()] = held.parts[0];
      if (warp == 0) slots[place].parts[1][lane_index()] = held.parts[1];
      if (p + 1 + warp < TILE_STEPS) fetch(p + 1);
    }
    barrier_sync(EXPRESS_READY, 32 * WORKERS);
    return slots;
  }

 private:
  DEVICE void fetch(int p) {
    const Slot& slot = first[slots_before_step(p)];
    held.parts[0] = load_relaxed(slot.parts[0] + lane_index());
    if (warp == 0) held.parts[1] = load_relaxed(slot.parts[1] + lane_index());
  }
};
""",
    "cholesky/fast_diagonal.cuh": r"""// How the workers factor a diagonal tile in fast precision. The steps are those of tile/diagonal.cuh, with two changes:
// a pivot fragment is inverted by Newton's iteration if that converges, and every residual is tallied for the guard.

// Before the tile's updates. A worker's two slots are its own until its turn on the chain ends.
template <class Scratch>
DEVICE void prepare_diagonal(Scratch& scratch, Floats (&fragments)[TILE_STEPS], int warp) {
  store(scratch.pivot(warp), Newton::shares());
  if (warp == 0) fragments[0] = mirrored(fragments[0], scratch.inverse(0));
}

// Replaces the fragment in `cells` by its factor. Out of line, so that it takes no registers from the usual path.
template <class Numerics>
RARELY_CALLED void eliminate_instead(Elimination<Numerics>& elimination, float* cells, Stored<Numerics>& inverse) {
  elimination.prepare();
  elimination.factor(Floats::read(cells, 16), cells);
  store(inverse, Numerics::coupled(elimination.inverse()));
  elimination.lower().write(cells, 16);
}

// One worker's part. With a stash, its tallies and stores wait until the chain has left the tile.
template <class Numerics, class Scratch>
struct IteratedTile {
  using Floats = Fragment<typename Numerics::Real>;
  using Rounded = typename Numerics::Rounded;
  using Precise = typename Numerics::Precise;

  const Turn& turn;
  Scratch& scratch;
  DiagonalPublisher publisher;
  Tally<Numerics>& tally;
  int warp, warps;

  // The first `warps` warps call this.
  DEVICE void factor(Floats (&fragments)[TILE_STEPS]) {
#pragma unroll 1
    for (int p = 0; p < warp - 1; ++p) {
      barrier_sync(PIVOTS_READY, at_pivots(p));
      const Floats b = fragments[0];
      const Rounded left = solve_and_share(p, b);
      barrier_sync(PANEL_READY, at_panel(p));
      advance<Numerics>(&fragments, warp - p, &left, scratch.panel(p));
      publisher.solved(p, Numerics::negated(left));
      if (STASHES)
        stash(p, b, left);
      else
        settle(p, b, left);
    }

    // From here on, this warp is the chain. The last update hardly moves the diagonal, so the balance need not wait.
    Floats a = warp > 0 ? fragments[1] : fragments[0];
    const Balance balance(a);
    if (warp > 0) a = mirrored(a, scratch.inverse(warp));
    Newton newton(load<Newton::Shares>(scratch.pivot(warp)));
    Rounded left = {};
    if (warp > 0) {
      barrier_sync(PIVOTS_READY, at_pivots(warp - 1));
      left = solve_and_share(warp - 1, fragments[0]);
      a = Numerics::updated(a, left, Numerics::negated(left));
      barrier_arrive(PANEL_READY, at_panel(warp - 1));
      publisher.solved(warp - 1, Numerics::negated(left));
    }
    uint4 y;
    Floats lower = {};
    const bool converged = newton.invert(a, balance, y);
    Precise inverse = Numerics::near_diagonal(y, balance.columns);
    // An elimination leaves only float32's residual, and would be wasted on a matrix that must be redone.
    if (__builtin_expect(!converged, 0) && !check_pivots<false>(turn, a, warp)) {
      float* cells = reinterpret_cast<float*>(&scratch.pivot(warp));
      __syncwarp();
      a.write(cells, 16);
      eliminate_instead(scratch.elimination, cells, scratch.inverse(warp));
      inverse = load<Precise>(scratch.inverse(warp)), lower = Floats::read(cells, 16);
      __syncwarp();
    }
    store(scratch.inverse(warp), inverse);
    barrier_arrive(PIVOTS_READY, at_pivots(warp));

    publisher.inverted(inverse);
    if (converged) lower = lower_triangle(Numerics::solve_near_diagonal(a, inverse));
    const Precise precise = Numerics::precise(lower), negated = Numerics::negated(precise);
    store(scratch.pivot(warp), negated);
    publisher.factored(negated);

    if (converged) check(warp, lower_triangle(a + product<false>(precise, negated)));
    check_pivots<true>(turn, lower, warp);
    if (STASHES && publisher.wanted) turn.wait(turn.mailbox().reports[TILE_STEPS - 1]);
    publisher.strip.store(warp, lower, false);
    if (warp > 0) settle(warp - 1, fragments[0], left);
    if (STASHES) settle_stash();
  }

 private:
  // Threads at the barriers of step p.
  DEVICE int at_pivots(int p) const { return 32 * (warps - p); }
  DEVICE int at_panel(int p) const { return 32 * (warps - p - 1); }

  DEVICE Rounded solve_and_share(int p, const Floats& b) {
    Rounded left[1];
    Numerics::solve({b}, Numerics::load_near_diagonal(scratch.inverse(p)), scratch.inverse(p), left);
    store(scratch.panel(p)[warp - p - 1], Numerics::negated(left[0]));
    return left[0];
  }

  DEVICE Unsettled& stashed(int p) const { return turn.shared.express.unsettled[triangle(warp - 2) + p]; }

  DEVICE void stash(int p, const Floats& b, const Rounded& left) const {
    each<2>([&](int i) { stashed(p).given[i][lane_index()] = b.piece(i); });
    store(stashed(p).solved, left);
  }

  // The call ends with this, so several fragments go side by side. The last of them may be repeated.
  DEVICE void settle_stash() {
    constexpr int TOGETHER = 3;
#pragma unroll 1
    for (int first = 0; first < warp - 1; first += TOGETHER) {
      const auto step = [&](int i) { return min(first + i, warp - 2); };
      each<TOGETHER>([&](int i) { turn.wait(turn.mailbox().reports[step(i)]); });
      Floats residuals[TOGETHER];
      Rounded left[TOGETHER];
      each<TOGETHER>([&](int i) {
        each<2>([&](int k) { residuals[i].set_piece(k, stashed(step(i)).given[k][lane_index()]); });
        left[i] = load<Rounded>(stashed(step(i)).solved);
        residuals[i] = Numerics::residual(residuals[i], left[i], load<Precise>(scratch.pivot(step(i))));
      });
      each<TOGETHER>([&](int i) {
        const float rows = tally.rows;
        check(step(i), residuals[i]);
        if (first + i != step(i)) tally.rows = rows;
      });
      each<TOGETHER>([&](int i) { publisher.strip.store(step(i), Numerics::value(left[i]), true); });
    }
  }

  DEVICE void check(int p, const Floats& residual) { tally.template add<1>(turn, p, {residual}, {publisher.strip}); }

  // Tallies and stores fragment p, which was solved from `b`. Warp p has its factor ready when it reports that step.
  DEVICE void settle(int p, const Floats& b, const Rounded& left) {
    turn.wait(turn.mailbox().reports[p]);
    check(p, Numerics::residual(b, left, load<Precise>(scratch.pivot(p))));
    publisher.strip.store(p, Numerics::value(left), true);
  }
};
""",
    "cholesky/fast_solve.cuh": r"""// How the workers solve a tile below the diagonal in fast precision.
//
// Each tile of a row waits for all eight steps of the one to its left, so with few matrices these solves set the pace
// as much as the pivots do. Such a tile is first solved in a hurry, and then again for the guard and the output.

// Solves a copy of the strip, and only publishes the results.
template <class Numerics>
DEVICE void hurry(const Turn& turn, const Entries (&strip)[TILE_STEPS], int warp) {
  HurriedSteps steps(turn.operands(turn.task.column).diagonal_step(0), turn.shared.express.inbox, warp);
  Entries fragments[TILE_STEPS];
  each<TILE_STEPS>([&](int q) { fragments[q] = strip[q]; });
  Step* slabs = turn.operands(turn.task.row).slabs(TILE_STEPS * turn.task.column);
  each<TILE_STEPS>([&](int p) {
    const Slot* step = steps.take(p);
    const Precise inverse = Numerics::load_near_diagonal(step[INVERSE]);
    Rounded left[1], right[TILE_STEPS];
    each<TILE_STEPS>([&](int q) {
      if (q > p) right[q] = load<Rounded>(step[slot_of_strip(p, q)]);
    });
    Numerics::solve({fragments[p]}, inverse, step[INVERSE], left);
    slabs[p].publish(warp, Numerics::flipped(left[0]));
    each<TILE_STEPS>([&](int q) {
      if (q > p) fragments[q] = Numerics::updated(fragments[q], left[0], right[q]);
    });
    turn.report(p);
    stamp(turn, STEP + p, warp == 0);
  });
  turn.wait(turn.mailbox().published);  // or the herald's fence would wait for the output too
}

// The diagonal tile's steps come from the ring. The strips move up as in `advance`.
template <class Numerics, int HEIGHT>
DEVICE void solve_and_tally(const Turn& turn, Entries (&fragments)[HEIGHT][TILE_STEPS],
                            const TileStrip (&strips)[HEIGHT], Tally<Numerics>& tally, int warp, RingCursor& cursor,
                            bool published) {
  constexpr bool ROOMY = HEIGHT == 1;  // there are registers to load early, and to tally late
  const Task& task = turn.task;
  Step* slabs[HEIGHT];
  each<HEIGHT>([&](int h) { slabs[h] = turn.operands(task.row + h).slabs(TILE_STEPS * task.column); });
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    const Slot* step = cursor.take().slots;
    const Precise inverse = Numerics::load_near_diagonal(step[INVERSE]);
    Rounded left[HEIGHT], right[TILE_STEPS - 1];
    const auto fetch = [&](int q) { right[q] = load<Rounded>(step[slot_of_strip(0, q + 1)]); };
    const auto update = [&](int q) {
      each<HEIGHT>([&](int h) { fragments[h][q] = Numerics::updated(fragments[h][q + 1], left[h], right[q]); });
    };
    Precise lower;
    if (ROOMY) each<3>(fetch), lower = load<Precise>(step[PIVOT_FRAGMENT]);
    Entries residuals[HEIGHT];
    each<HEIGHT>([&](int h) { residuals[h] = fragments[h][0]; });
    Numerics::solve(residuals, inverse, step[INVERSE], left);
    if (!ROOMY) lower = load<Precise>(step[PIVOT_FRAGMENT]);
    if (Variant::resident)
      slabs[0][p].store(warp, Numerics::flipped(left[0]));
    else if (!published)
      each<HEIGHT>([&](int h) { slabs[h][p].publish(warp, Numerics::flipped(left[h])); });
    each<HEIGHT>([&](int h) { residuals[h] = Numerics::residual(residuals[h], left[h], lower); });
    if (!ROOMY) tally.add(turn, p, residuals, strips), each<3>(fetch);
    each<3>(update);
    if (p < 4) {
      each<4>([&](int q) { fetch(3 + q); });
      each<4>([&](int q) { update(3 + q); });
    }
    if (!published) turn.report(p), stamp(turn, STEP + p, warp == 0);
    cursor.release();
    if (ROOMY) tally.add(turn, p, residuals, strips);
    each<HEIGHT>([&](int h) { keep_solved(turn, task.row + h, strips[h], warp, p, left[h]); });
  }
}
""",
    "cholesky/finish.cuh": r"""// How the workers finish a task once it has all its updates: they factor a diagonal tile, and solve any other against
// the diagonal tile above it. Either way each step is published as soon as it is done. Fast precision has its own way
// to do each, in fast_diagonal.cuh and fast_solve.cuh.

// What a worker carries through the steps of a task, besides its strips.
struct Accounts {
  Omitted omitted;
  Tally<Numerics> tally;
};

// Lowers the matrix's `info` to the tile's first failed pivot, if that is among its `rows`. Zero stands for none.
DEVICE void note_failure(const Turn& turn, int failure, int rows) {
  const int order = TILE * turn.task.row + failure + 1;
  int* info = turn.args.info + turn.task.matrix;
  if (failure < rows && lane_index() == 0 && atomicCAS(info, 0, order) != 0) atomicMin(info, order);
  __syncwarp();
}

// What a worker can do for a diagonal tile before its updates.
template <class Numerics>
DEVICE void prepare_diagonal(DiagonalScratch<Numerics, WORKERS>& scratch, Entries (&)[TILE_STEPS], int warp) {
  scratch.eliminations[warp].prepare();
}

template <class Numerics, class Scratch>
DEVICE void factor_diagonal(const Turn& turn, Scratch& scratch, Entries (&fragments)[TILE_STEPS],
                            const TileStrip& strip, Accounts& accounts, int warp) {
  const int lane = lane_index(), rows = min(TILE, int(turn.args.n) - TILE * turn.task.row), warps = (rows + 15) / 16;
  // The steps that go on without this warp.
  turn.report_ahead(lane < TILE_STEPS && (lane > warp || warp >= warps));
  if (warp >= warps) return;
  const DiagonalPublisher publisher{turn, strip, warp};
  if constexpr (Variant::fast) {
    IteratedTile<Numerics, Scratch>{turn, scratch, publisher, accounts.tally, warp, warps}.factor(fragments);
  } else {
    factor_tile(fragments, accounts.omitted, scratch, warp, warps, publisher);
    publisher.empty_stash();
    if (Variant::info && warp == warps - 1) note_failure(turn, scratch.first_failure(rows), rows);
  }
}

// The diagonal tile's steps as the loader brings them.
struct RingSteps {
  RingCursor& cursor;

  DEVICE const Slot* take(int) { return cursor.take().slots; }
  DEVICE void release() { cursor.release(); }
};

// In the form of RoomyAdvance, for which doubles have too few registers.
template <class Numerics>
struct PlainAdvance {
  int remaining;
  const Slot* right;

  DEVICE void operator()(Entries (&strip)[TILE_STEPS], const Rounded& left) const {
    advance<Numerics>(&strip, remaining, &left, right);
  }
};

// In full precision. `steps` is RingSteps or ExpressSteps. Stores would slow the chain, so a tile on it STORES_LATE,
// from what it has published.
template <class Numerics, bool STORES_LATE, class Steps>
DEVICE void solve_below(const Turn& turn, Entries (&fragments)[TILE_STEPS], const TileStrip& strip, Omitted& omitted,
                        int warp, Steps steps) {
  const Task& task = turn.task;
  // A diagonal tile that gets this one by express adds up for itself what the update omits.
  const bool saves_omitted = !on_chain(task) || task.row >= turn.args.end;
  Step* slabs = turn.operands(task.row).slabs(TILE_STEPS * task.column);
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    const Precise b = Numerics::right_hand_side(fragments[0]);
    const Slot* step = steps.take(p);
    const auto lower = [&] { return load<Precise>(step[PIVOT_FRAGMENT]); };
    const Entries x = Numerics::solve(fragments[0], b, load<Precise>(step[INVERSE]), lower);
    const Either<sizeof(Real) == 4, RoomyAdvance<Numerics, TILE_STEPS>, PlainAdvance<Numerics>> advance_by{
        TILE_STEPS - 1 - p, step + slot_of_strip(0, 1)};
    const Rounded left = Numerics::rounded(x);
    slabs[p].publish(warp, unmistakable(Numerics::flipped(left)));
    omitted.add(left);
    if (p == TILE_STEPS - 1 && saves_omitted) omitted.save(turn.omitted_of(warp));
    turn.report(p);
    stamp(turn, STEP + p, warp == 0);
    advance_by(fragments, left);
    steps.release();
    if (!STORES_LATE) keep_solved(turn, task.row, strip, warp, p, left);
  }
  if constexpr (STORES_LATE) {
    Rounded solved[TILE_STEPS];
    each<TILE_STEPS>([&](int p) { solved[p] = Numerics::flipped(slabs[p].peek(warp)); });
    turn.wait(turn.mailbox().published);
    each<TILE_STEPS>([&](int p) { keep_solved(turn, task.row, strip, warp, p, solved[p]); });
  }
}
""",
    "cholesky/guard.cuh": r"""// Fast precision's guard. It lists a matrix for the redo in full precision unless its residual is proved to be within
// the leaderboard's tolerance, 20 n 2^-23 times the 1-norm of A, and all its pivots are strong.
//
// Updates use the factor exactly as it is returned. So apart from float32 rounding, a fragment's residual is what its
// own solve or factorization leaves, B - X L', and the workers compute that. A column of the symmetric residual runs
// along a row of the lower triangle and then down a column. Each task therefore bounds the sums of magnitudes along its
// rows and down its columns. Its auditor warp divides them by a lower bound on the tolerance, and adds these shares to
// a ledger, which has a word for each row of tiles. The sums are integers, so the verdict does not depend on their
// order.

constexpr float WEAKEST_PIVOT = 0x1p-6f;  // as a share of its diagonal entry

// In the ledger's units. An eighth of the tolerance is left for float32 rounding. A diagonal tile is charged only for
// what exceeds its allowance, so that the last task of a matrix seldom has to wait for the ledger.
constexpr u32 WHOLE_TOLERANCE = 1 << 18, DIAGONAL_ALLOWANCE = WHOLE_TOLERANCE / 16 * 3;
constexpr u32 LEDGER_LIMIT = WHOLE_TOLERANCE / 8 * 7 - DIAGONAL_ALLOWANCE;

DEVICE u32* ledger_of(const Turn& turn) {
  return reinterpret_cast<u32*>(turn.args.notes) + u64(turn.task.member) * turn.args.tiles();
}

// For numbers that are not negative. NaN counts as the largest.
DEVICE float warp_max(float value) { return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(value))); }
DEVICE float warp_min(float value) { return __uint_as_float(__reduce_min_sync(ALL_LANES, __float_as_uint(value))); }

// The sum over the lanes whose numbers differ only in the bits from FIRST to LAST.
template <int FIRST, int LAST>
DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int bit = FIRST; bit <= LAST; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

// ---- The loader

// Every other task of a matrix comes after its first, so that one can clear the ledger.
DEVICE void open_ledger(const Turn& turn) {
  if (turn.task.exists() && turn.task.row == 0)
    for (int row = lane_index(); row < turn.args.tiles(); row += 32) store_relaxed(ledger_of(turn) + row, 0u);
}

// `down` and `across` are this lane's share of the diagonal, in the task's rows and columns. Tallies are in the units
// of the largest of these once it is scaled, which keeps them from overflowing.
template <class Real>
DEVICE void brief_guard(const Turn& turn, const Real (&down)[4 * TALLEST], const Real (&across)[4 * WIDEST]) {
  Briefing& briefing = turn.briefing();
  float least = Numerics::scale_for(across[0]);
  each<4 * WIDEST>([&](int i) { least = fminf(least, Numerics::scale_for(across[i])); });
  each<4 * TALLEST>([&](int i) { least = fminf(least, Numerics::scale_for(down[i])); });
  least = warp_min(least);
  if (lane_index() == 0) briefing.least_scale = least;
  each<4 * WIDEST>([&](int i) {
    if (i >= 4 && !turn.task.abreast()) return;
    const float scale = Numerics::scale_for(across[i]);
    briefing.column_weights[32 * i + lane_index()] = reciprocal_of_power(scale) * least * least;
    if (i < 4) briefing.weakest_pivot(32 * i + lane_index()) = across[i] * scale * scale * WEAKEST_PIVOT;
  });
}

// ---- The workers

// One worker's bounds on the residual of a task. Without a guard it does nothing.
template <class Numerics>
struct Tally {
  float rows = 0;    // the sum of all this lane's entries
  float column = 0;  // the most that it has in any one column

  // Adds the residuals of step p in each of the task's tiles.
  template <int HEIGHT>
  DEVICE void add(const Turn& turn, int p, const Floats (&residuals)[HEIGHT], const TileStrip (&strips)[HEIGHT]) {
    const float4 weights = piece_at(turn.briefing().column_weights + 16 * p + Floats::column(0));
    each<4>([&](int c) {
      float sum = fabs(residuals[0].at(0, c)) * strips[0].unscale[0];
      each<2 * HEIGHT>([&](int i) {
        if (i > 0) sum = fma(fabs(residuals[i / 2].at(i % 2, c)), strips[i / 2].unscale[i % 2], sum);
      });
      sum *= entry_of(weights, c);
      rows += sum, column = fmaxf(column, sum);
    });
  }

  // Four lanes share a row, and eight a column.
  DEVICE void hand_in(const Turn& turn, int warp) const {
    if constexpr (Numerics::NEEDS_GUARD) {
      const float2 bounds = {warp_max(sum_over_lanes<1, 2>(rows)), warp_max(sum_over_lanes<4, 16>(column))};
      if (lane_index() == 0) turn.briefing().tallies[warp] = bounds;
      warp_arrive(turn.briefing().tallied);
    }
  }
};

// A weak pivot means an ill-conditioned matrix, which rounding to fp16 could make indefinite. Anything that is not
// finite in a row reaches that row's pivot, and fails the comparison too. The fragment has the pivots' ROOTS on its
// diagonal, or is still to be factored, which can only lower that. Returns whether the matrix must be redone.
template <bool ROOTS>
DEVICE bool check_pivots(const Turn& turn, const Floats& fragment, int warp) {
  bool weak = false;
  each<2>([&](int half) {
    const int row = 16 * warp + Floats::row(half);
    const float entry = on_diagonal(fragment, half), pivot = ROOTS ? entry * fabs(entry) : entry;
    const bool counts = lane_index() % 4 == lane_index() / 8 && TILE * turn.task.row + row < int(turn.args.n);
    weak |= counts && !(pivot >= turn.briefing().weakest_pivot(row));
  });
  weak = __any_sync(ALL_LANES, weak);
  if (weak && lane_index() == 0) turn.ask_for_redo();
  return weak;
}
""",
    "cholesky/herald.cuh": r"""// The herald warp turns the workers' reports into progress that other blocks can see. Then it writes the zeros that
// mirror the task above the diagonal.

// Once the last tile has its updates, a matrix's operands are dead. L2 would otherwise write them all to memory. An
// express reader of an abandoned matrix could still be polling, and must not find an old mark.
constexpr bool DISCARDS = !Variant::express && !Variant::panels && !Variant::redo && !Variant::resident;

DEVICE void discard_operands(const Turn& turn) {
  turn.wait(turn.mailbox().reports[0]);
  char* end = reinterpret_cast<char*>(turn.operands(turn.task.row).diagonal_step(0));
#pragma unroll 4
  for (char* line = turn.operands(0).start + L2_LINE * lane_index(); line < end; line += 32 * L2_LINE)
    discard_line(line);
}

DEVICE void run_herald(Turn turn, u32 members) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  while (turn.receive()) {
    if (writes_express(args, task)) {
      turn.wait(turn.mailbox().reports[LOADS_ISSUED]);
      if (lane_index() == 0) raise_release(turn.state(task.row).armed + task.diagonal(), 1);
    }
    u32* steps = &turn.state(task.row + (lane_index() & task.tall())).steps;
    if (!Variant::resident && has_readers(args, task))
      turn.relay_steps([&](int done) {
        if (lane_index() <= task.tall()) raise_release(steps, TILE_STEPS * task.column + (done << task.abreast()));
      });
    stamp(turn, PUBLISHED);
    if (!Variant::resident) warp_arrive(turn.mailbox().published);
    if (DISCARDS && task.member < int(args.discarded) && !has_readers(args, task)) discard_operands(turn);
    turn.vacate();
    write_own_zeros(turn);
  }
  depart(args, members);
}
""",
    "cholesky/issuer.cuh": r"""// With products in tensor memory, the issuer warp starts each task's as soon as the loader brings their operands.

// A template, so that only the variants which have an issuer compile it.
template <class Product, class RingCursor>
DEVICE void run_issuer(Turn turn) {
  if constexpr (Variant::issued) {
    const Task& task = turn.task;
    RingCursor cursor{turn.shared.ring};
    for (; turn.receive(); turn.vacate()) {
      const int steps = ring_steps_end(turn.args, task) - TILE_STEPS * int(turn.args.first);
      Product::issue(cursor, steps, task.diagonal(), 1 + task.tall());
    }
    cursor.close();
  }
}
""",
    "cholesky/loader.cuh": r"""// The loader warp draws tasks, waits until other blocks have published their operands, and copies those into the ring.

// Gives the workers their scales, once they may also poll what they get by express.
DEVICE void brief(const Turn& turn, Watch& watch) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  Briefing& briefing = turn.briefing();
  const auto diagonal = [&](int tile, int i) {
    const int index = min(TILE * tile + 32 * i + lane_index(), int(args.n) - 1);
    const Real entry =
        Variant::in_place ? __ldg(args.diagonals + task.matrix * args.n + index) : turn.given(index, index);
    return Variant::shifted ? entry + turn.shift() : entry;
  };
  Real down[4 * TALLEST], across[4 * WIDEST];
  each<4>([&](int i) {
    down[i] = diagonal(task.row, i), across[i] = diagonal(task.column, i);
    if constexpr (Variant::tall) down[4 * (TALLEST - 1) + i] = diagonal(task.last_row(), i);
    if constexpr (Variant::abreast) across[4 * (WIDEST - 1) + i] = diagonal(task.last_column(), i);
  });
  each<4 * TALLEST>([&](int i) { briefing.row_scales[32 * i + lane_index()] = Numerics::scale_for(down[i]); });
  each<4 * WIDEST>([&](int i) {
    briefing.column_scales[32 * i + lane_index()] = resumed(args) ? 1 : Numerics::scale_for(across[i]);
  });
  if constexpr (sizeof(Real) == 8)
    each<4>([&](int i) {
      const Real scale = Numerics::scale_for(across[i]);
      briefing.diagonal[32 * i + lane_index()] = across[i] * scale * scale;
    });
  if constexpr (Numerics::NEEDS_GUARD) brief_guard(turn, down, across);
  bool failed = false;
  if (reads_express(args, task)) {
    watch.follow(turn.state(task.column).armed + !task.diagonal());
    failed = !watch.await(1);
  }
  if (lane_index() == 0) briefing.failed = failed;
  turn.mailbox().briefed.arrive();
}

// The steps left of the task's tiles, from its rows and from the row of its column.
template <class RingCursor>
DEVICE void load_updates(const Turn& turn, RingCursor& cursor, Watch& watch) {
  constexpr int DEPTH = decltype(Stage::slabs)::DEPTH;
  const Task& task = turn.task;
  const OperandRow upper = turn.operands(task.row), lower = turn.operands(task.last_row());
  const OperandRow right = turn.operands(task.column);
  const int end = ring_steps_end(turn.args, task), lane = lane_index();
  watch.follow(&turn.state(lane == 0 ? task.row : lane == 1 ? task.last_row() : task.column).steps);
  const int first = TILE_STEPS * turn.args.first;
  cursor.template fill_slabs<DEPTH>(watch, first, end, [&](u32 step, Stage& stage, PhaseBarrier& filled) {
    constexpr u32 BYTES = sizeof(stage.slabs.right);
    bulk_copy(stage.slabs.right, right.slabs(step), BYTES, filled);
    if (task.diagonal()) return BYTES;
    bulk_copy(stage.slabs.left[0], upper.slabs(step), BYTES, filled);
    if (!task.tall()) return 2 * BYTES;
    bulk_copy(stage.slabs.left[TALLEST - 1], lower.slabs(step), BYTES, filled);
    return 3 * BYTES;
  });
}

// The steps of the diagonal tile above the task.
template <class RingCursor>
DEVICE void load_diagonal_steps(const Turn& turn, RingCursor& cursor, Watch& watch) {
  const int column = turn.task.column, first = TILE_STEPS * column;
  const OperandRow row = turn.operands(column);
  watch.follow(&turn.state(column).steps, watch.seen_by(2));  // as in `load_updates`
  cursor.fill(watch, first, first + TILE_STEPS, [&](u32 step, typename RingCursor::Stage& stage, PhaseBarrier& filled) {
    const int p = step % TILE_STEPS;
    const u32 bytes = slots_in_step(p) * sizeof(Slot);
    bulk_copy(stage.slots, row.diagonal_step(p), bytes, filled);
    return bytes;
  });
}

// A matrix that is to be redone needs no more work. Tasks of it that are under way may be waiting for this one, so it
// passes for done, and leaves nothing that an express reader would take for a mark.
DEVICE bool abandon(const Turn& turn) {
  const Task& task = turn.task;
  if (!Numerics::NEEDS_GUARD || !task.exists()) return false;
  if (!__any_sync(ALL_LANES, load_relaxed(turn.args.control->redo_marks + task.matrix))) return false;
  if (writes_express(turn.args, task)) {
    const OperandRow row = turn.operands(task.row);
    uint4* words = reinterpret_cast<uint4*>(row.slabs(TILE_STEPS * task.column));
    const u32 bytes = task.diagonal() ? slots_before_step(TILE_STEPS) * sizeof(Slot) : TILE_STEPS * sizeof(Step);
    for (u32 i = lane_index(); i < bytes / 16; i += 32) store_relaxed(words + i, uint4{});
    __syncwarp();
    if (lane_index() == 0) raise_release(turn.state(task.row).armed + task.diagonal(), 1);
  }
  if (!Variant::resident && lane_index() <= task.tall())
    raise_release(&turn.state(task.row + lane_index()).steps, TILE_STEPS * (task.last_column() + 1));
  __syncwarp();
  return true;
}

// At the start all blocks would load at once. Tiles that are not needed for a while let the first column go ahead, and
// in fast precision the later ones wait long enough for a matrix that is hard from its start to be flagged. Returns
// whether that may have happened.
DEVICE bool hold_back(const Turn& turn, Watch& watch) {
  const int first = turn.args.first, columns = turn.task.column - first;
  if (!Variant::express || !turn.task.exists() || columns == 0) return false;
  if (turn.task.row == first + 1) {  // the second diagonal tile waits only for the first one's loads
    watch.follow(turn.state(first).armed + 1);
    watch.await(1);
    return false;
  }
  watch.follow(&turn.state(first).steps);
  watch.await(TILE_STEPS * first + (Variant::fast ? min(5 * columns - 4, TILE_STEPS) : 1));
  return true;
}

// The next task that is worth doing. Most of the first ones come too early for any matrix to have been flagged.
DEVICE void draw_task(Turn& turn, Schedule& schedule, Watch& watch) {
  do turn.task = schedule.draw();
  while ((turn.count > 0 || hold_back(turn, watch) || resumed(turn.args)) && abandon(turn));
}

template <class RingCursor>
DEVICE void run_loader(Turn turn, u32 members) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  RingCursor cursor{turn.shared.ring};
  Schedule schedule{args, members};
  Watch watch;
  for (;; ++turn.count) {
    turn.await_vacancy();
    draw_task(turn, schedule, watch);
    if constexpr (Numerics::NEEDS_GUARD) open_ledger(turn);
    if (Variant::info && task.exists() && task.row == 0) args.info[task.matrix] = 0;
    if (turn.count == 0) barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);  // the block is set up while this draws
    turn.post();
    if (!task.exists()) return;
    brief(turn, watch);
    if (task.abreast()) {
      if constexpr (Variant::abreast) load_abreast(turn, cursor, watch);
    } else if constexpr (!Variant::resident) {
      load_updates(turn, cursor, watch);
      // The ring is no part of a solve on the chain. A ticket drawn now would lie idle, while another block might be
      // free.
      if (task.diagonal() || (on_chain(task) && !Variant::fast))
        turn.wait(turn.mailbox().reports[TILE_STEPS / 2]);
      else
        load_diagonal_steps(turn, cursor, watch);
    }
  }
}
""",
    "cholesky/operands.cuh": r"""// The operands in the workspace: finished parts of the factor, scaled and rounded, and laid out as their readers want
// them in shared memory, so that every read is one linear copy.
//
// Each row of tiles is a sequence of steps. A step left of the diagonal tile is a slab. Step p of the diagonal tile is
// what a solve needs: the pivot fragment's inverse, then that fragment and those below it, negated.

using Step = Slab<Rounded::PARTS>;
using Slot = Stored<Numerics>;

// The slots of a diagonal tile's step p.
constexpr int INVERSE = 0, PIVOT_FRAGMENT = 1, MOST_SLOTS = TILE_STEPS + 1;
DEVICE constexpr int slot_of_strip(int p, int strip) { return PIVOT_FRAGMENT + strip - p; }
DEVICE constexpr int slots_in_step(int p) { return MOST_SLOTS - p; }
DEVICE constexpr int slots_before_step(int p) { return p * (2 * MOST_SLOTS + 1 - p) / 2; }

constexpr int RESIDENT_TILES = 4;  // see residence.cuh

struct OperandRow {
  char* start;
  int row;

  // The last diagonal tile of a matrix has no readers and takes no room.
  DEVICE OperandRow(char* operands, int member, int tiles, int row)
      : start(operands + member * (offset(tiles) - DIAGONAL_BYTES) + offset(row)), row(row) {}

  DEVICE OperandRow(char* residence, int row) : start(residence), row(row) {}

  // Resident tiles take their places in turn. The last two replace one that their own update is the last to read.
  DEVICE Step* slabs(int step) const {
    const u32 column = u32(step) / TILE_STEPS, place = (row - 1 + column * (5 - column) / 2) % RESIDENT_TILES;
    return reinterpret_cast<Step*>(start) +
           (Variant::resident ? int(TILE_STEPS * place + u32(step) % TILE_STEPS) : step);
  }

  DEVICE Slot* diagonal_step(int p) const {
    Step* end = reinterpret_cast<Step*>(start) + TILE_STEPS * (Variant::resident ? RESIDENT_TILES : row);
    return reinterpret_cast<Slot*>(end) + slots_before_step(p);
  }

 private:
  static constexpr u64 DIAGONAL_BYTES = slots_before_step(TILE_STEPS) * sizeof(Slot);
  static DEVICE u64 offset(u64 row) { return row * (row - 1) / 2 * TILE_STEPS * sizeof(Step) + row * DIAGONAL_BYTES; }
};
""",
    "cholesky/pair.cu": r"""// 128 < n <= 256, in float32. Two blocks factor one matrix, for batches that leave them a multiprocessor each.
//
// The first factors the leading tile, and sends each step to the second's shared memory. There, eight warps solve the
// strips beneath that tile, and eight others subtract the results from the trailing square, which they then factor.
//
// Compile-time parameters: ALIGNED (rows start on 16 bytes), SHARED_BYTES, and those of flags.py.
#include "numerics/halves.cuh"
#include "ptx/cluster.cuh"
#include "tile/strip.cuh"
#include "tile/trailing.cuh"

using Numerics = FullNumerics<true>;
using MatrixStrip = Strip<float, ALIGNED, READS_COLUMNS, WRITES_COLUMNS>;

// One step of the leading tile, as right operands.
struct Step {
  Stored<Numerics> inverse, pivots, below[TILE_STEPS];
};

// What the first block sends: each step by its number, and these.
enum Message { SCALES = TILE_STEPS, FAILURE, MESSAGES };

struct Shared {
  DiagonalScratch<Numerics, TILE_STEPS> square;
  Step steps[TILE_STEPS];
  SolvedStrips<Numerics, TILE_STEPS> beneath;
  MatrixStrip::Sorter sorters[2 * TILE_STEPS];
  alignas(16) float scales[2 * TILE];
  uint4 failure;  // the leading tile's
  PhaseBarrier landed[MESSAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  const float* input;
  float* output;
  int* info;
  u64 n;
};

// A listener for `factor_tile`, in both blocks.
struct Sender {
  static constexpr bool PUBLISHES = true;

  Shared& shared;
  const MatrixStrip& strip;
  int warp;
  bool sends;

  DEVICE void solved(int p, const Split& right) const { put(shared.steps[p].below[warp - p - 1], right, p); }

  DEVICE Floats eliminated(const Elimination<Numerics>& own) const {
    if (sends) put(shared.steps[warp].inverse, own.inverse(), warp);
    const Floats lower = own.lower();
    put(shared.steps[warp].pivots, Numerics::negated(Numerics::precise(lower)), warp);
    return lower;
  }

  DEVICE void keep(int p, const Floats& fragment, bool left) const { strip.store(p, fragment, left); }

  DEVICE void put(Stored<Numerics>& slot, const Split& operand, int p) const {
    if (sends) each<2>([&](int i) { send(slot.parts[i][lane_index()], operand.parts[i], shared.landed[p]); });
  }
};

DEVICE void solve_strip(Floats (&fragments)[TILE_STEPS], Shared& shared, const MatrixStrip& strip, int place) {
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    const Step& step = shared.steps[p];
    const Split b = Numerics::right_hand_side(fragments[0]);
    dawdle();
    shared.landed[p].wait(0);
    const Split left = Numerics::rounded(
        Numerics::solve(fragments[0], b, load<Split>(step.inverse), [&] { return load<Split>(step.pivots); }));
    shared.beneath.share(p, place, left);
    advance<Numerics>(&fragments, TILE_STEPS - 1 - p, &left, step.below);
    strip.store(p, Numerics::value(left), true);
  }
}

// Before any load, which the fence in `arrive_in_pair` would wait for.
DEVICE void set_up(Shared& shared, bool second, int lower) {
  const u32 i = warp_index();
  shared.beneath.init(i, lower);
  if (second && lane_index() == 0 && i < MESSAGES) {
    const u32 step_bytes = (TILE_STEPS + 1 - i) * sizeof(Stored<Numerics>);
    shared.landed[i].init(1);
    bulk_commit(i == SCALES ? TILE * sizeof(float) : i == FAILURE ? sizeof(uint4) : step_bytes, shared.landed[i]);
  }
  arrive_in_pair();
}

// The first block has the time for them, once its chain has ended.
DEVICE void store_zeros(float* output, int n, Shared& shared, int place) {
  barrier_sync(TASK_STARTED, 32 * TILE_STEPS);
#pragma unroll 1
  for (int strip = place; 16 * strip < n; strip += TILE_STEPS)
    MatrixStrip(output + place_of<WRITES_COLUMNS>(16 * strip, 0, n), n, 16 * strip, 0, shared.sorters)
        .store_zeros(strip + 1, (n + 15) / 16);
}

// For the last warp of each tile, of so many `rows`.
DEVICE void report_failure(const Arguments& args, Shared& shared, bool second, int rows) {
  const u32 own = shared.square.first_failure(rows);
  if (lane_index() > 0) return;
  if (!second) return send(shared.failure, {own}, shared.landed[FAILURE]);
  shared.landed[FAILURE].wait(0);
  const u32 failure = shared.failure.x < TILE ? shared.failure.x : TILE + own;
  args.info[blockIdx.x / 2] = failure < args.n ? failure + 1 : 0;
}

extern "C" __global__ void IN_PAIRS __launch_bounds__(64 * TILE_STEPS, 1) cholesky_pair(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int n = args.n, lower = (n + 15) / 16 - TILE_STEPS, place = warp_index() % TILE_STEPS;
  const bool second = blockIdx.x % 2, factors = warp_index() < TILE_STEPS;
  set_up(shared, second, lower);
  const int top = TILE * second + 16 * place, left = TILE * (second && factors), own = TILE * second + threadIdx.x;
  const float* input = args.input + u64(blockIdx.x / 2) * (n * n);
  float* output = args.output + u64(blockIdx.x / 2) * (n * n);
  const float diagonal = threadIdx.x < TILE && own < n ? __ldg(input + own * (n + 1)) : 1;
  Floats fragments[TILE_STEPS];
  MatrixStrip strip(output + place_of<WRITES_COLUMNS>(top, left, n), n, top, left, shared.sorters);
  const auto load = [&] { strip.load(fragments, input + place_of<READS_COLUMNS>(top, left, n)); };
  if (second != factors) load();
  if (factors) shared.square.eliminations[place].prepare();
  if (threadIdx.x < TILE) shared.scales[own] = Numerics::scale_for(diagonal);
  wait_in_pair();
  __syncthreads();
  if (!second && warp_index() == TILE_STEPS) {
    uint4& four = reinterpret_cast<uint4*>(shared.scales)[lane_index()];
    send(four, four, shared.landed[SCALES]);
  }
  if (top >= n || !(second || factors)) return;
  if (second && factors) load();
  if (!factors) shared.landed[SCALES].wait(0);
  strip.scale(fragments, shared.scales + top, shared.scales + left);
  if (!factors) return solve_strip(fragments, shared, strip, place);
  if (second) shared.beneath.subtract_from(fragments, place);
  const int warps = second ? lower : TILE_STEPS;
  factor_tile(fragments, {}, shared.square, place, warps, Sender{shared, strip, place, !second});
  if (INFO && place == warps - 1) report_failure(args, shared, second, second ? n - TILE : TILE);
  if (!second) store_zeros(output, n, shared, place);
}
""",
    "cholesky/pass.cuh": r"""// One pass over the tiles, in one precision. dataflow.cu includes this once for each of its passes, in a namespace that
// defines SECOND. So these parts have no include guards, and each relies on those before it.
// clang-format off
#include "cholesky/variant.cuh"
#include "cholesky/task.cuh"
#include "cholesky/operands.cuh"
#include "cholesky/residence.cuh"
#include "cholesky/express.cuh"
#include "cholesky/turn.cuh"
#include "cholesky/timeline.cuh"
#include "cholesky/schedule.cuh"
#include "cholesky/guard.cuh"
#include "cholesky/auditor.cuh"
#include "cholesky/results.cuh"
#include "cholesky/early.cuh"
#include "cholesky/publisher.cuh"
#include "cholesky/fast_diagonal.cuh"
#include "cholesky/fast_solve.cuh"
#include "cholesky/finish.cuh"
#include "cholesky/abreast.cuh"
#include "cholesky/zeros.cuh"
#include "cholesky/herald.cuh"
#include "cholesky/issuer.cuh"
#include "cholesky/loader.cuh"
#include "cholesky/worker.cuh"
// clang-format on

// Registers that each worker's thread gets from the helpers: more where it holds two strips, or a strip and its sums.
constexpr bool CROWDED =
    !Variant::fast || Variant::express || Variant::abreast || (Variant::tall && (Variant::issued || FAST_BY_LANES));
constexpr bool PACKED = sizeof(Real) == 8 || (Numerics::IN_LAPS && Product::OPERANDS_IN_REGISTERS && !Variant::express);
constexpr int GIFT = PACKED ? 64 : CROWDED ? 56 : 40;

enum Helper { LOADER, HERALD, AUDITOR };
constexpr int RECEIVERS = WORKERS + 1 + Numerics::NEEDS_GUARD + Variant::issued;  // of a task: all but the loader

// While the first tickets are drawn, the workers send for the tiles with which the chains begin.
DEVICE void prefetch_first_tiles(const Arguments& args) {
  const u32 tile = blockIdx.x / u32(args.batch), line = threadIdx.x / 2;
  const Real* matrix = args.input + (blockIdx.x - tile * args.batch) * args.n * args.n;
  each<sizeof(Real) / 2>([&](int i) {
    const u32 place = (2 * i + threadIdx.x % 2) * L2_LINE / sizeof(Real);
    const u32 row = TILE * tile + (Variant::reads_columns ? place : line),
              column = Variant::reads_columns ? line : place;
    if (tile < 2 && column <= row && row < args.n)
      prefetch_to_l2(matrix + place_of<Variant::reads_columns, u64>(row, column, args.n));
  });
}

// The whole block calls this, and then each warp takes its role, in which it first meets the others.
DEVICE void set_up(const Arguments& args, int warp) {
  Shared& shared = memory_of_pass();
  if (Variant::express && !Variant::redo && !Variant::panels && warp < WORKERS) prefetch_first_tiles(args);
  for (auto& mailbox : shared.mailboxes) mailbox.init(warp, RECEIVERS);
  if (threadIdx.x == BLOCK_THREADS - 1)
    for (auto& mailbox : shared.mailboxes) mailbox.briefing.tallied.init(WORKERS);
  shared.ring.init(warp);
  fence_async_shared();
}

template <bool WORKER>
DEVICE void run_role(const Arguments& args, u32 members, int warp) {
  const Turn turn(args, memory_of_pass());
  if (WORKER || warp != WORKERS + LOADER) barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
  if (WORKER) return run_worker(turn, members, Variant::issued ? reachable_strip(warp) : warp);
  const int helper = warp - WORKERS;
  if (helper == LOADER) run_loader<RingCursor>(turn, members);
  if (helper == HERALD) run_herald(turn, members);
  if (helper == AUDITOR && Numerics::NEEDS_GUARD) run_auditor(turn);
  if (Variant::issued && helper == ISSUER) run_issuer<Product, RingCursor>(turn);
}
""",
    "cholesky/protocol.cuh": r"""// What the blocks of a dataflow launch share in their control words, and the list of matrices to redo.
#pragma once
#include "flow/progress.cuh"

// One for each row of tiles, in each pass.
struct alignas(16) RowState {
  u32 steps;     // how many of its steps are among the operands
  u32 armed[2];  // set once an express reader may poll what the tile left of the diagonal, or on it, will write
};

// The low half of `tickets` counts those drawn. Where a second pass may follow, the high half counts the blocks that
// are BUSY in the first, and those that may still be STORING, and says whether a matrix is FLAGGED. A block adds itself
// with its first draw, so once the tickets have run out, no busy block means no unfinished task, however many blocks
// have yet to start.
constexpr u64 BUSY = 1ull << 32, STORING = 1ull << 47, FLAGGED = 1ull << 63;
constexpr u32 MOST_BLOCKS = STORING / BUSY - 1;

struct PassState {
  u64 tickets;
  u32 departed;
};

struct Control {
  PassState passes[2];
  u32 redo_count, padding[23];
  u32 redo_marks[1];  // one for each matrix; the RowStates follow

  DEVICE RowState* rows(u64 batch) { return reinterpret_cast<RowState*>(redo_marks + (batch + 3) / 4 * 4); }
};

// One thread lists a matrix for the redo that follows.
DEVICE void request_redo(Control* control, u32* redo_list, int matrix) {
  if (atomicExch(control->redo_marks + matrix, 1u) != 0) return;
  redo_list[atomicAdd(&control->redo_count, 1u)] = matrix;
  atomicOr(&control->passes[0].tickets, FLAGGED);
}

// One warp takes its block off the count that the word has in `unit`s, and waits until no block is left. Their own
// waits are bounded, so this one is more patient. Returns the high half of the word.
template <class Add>
DEVICE u32 leave_and_await(u64* word, u64 unit, Add add) {
  u64 seen = 0;
  if (lane_index() == 0) seen = add(word, -unit) - unit;
  u32 high = __shfl_sync(ALL_LANES, u32(seen >> 32), 0);
#pragma unroll 1
  for (u32 polls = 0; high & MOST_BLOCKS * u32(unit >> 32) && polls < 1u << 28; ++polls)
    high = __shfl_sync(ALL_LANES, u32(load_relaxed(word) >> 32), 0);
  return high;
}

// For one warp of a block that has finished the first pass. Returns whether a matrix is flagged, and only then has it
// waited for the stores of that pass.
DEVICE bool leave_and_await_verdict(Control* control) {
  u64* word = &control->passes[0].tickets;
  constexpr u32 FLAG = FLAGGED >> 32, BUSY_BLOCKS = MOST_BLOCKS;
  const u32 verdict = leave_and_await(word, BUSY, [](u64* to, u64 change) { return atomicAdd(to, change); });
  if ((verdict & (FLAG | BUSY_BLOCKS)) != FLAG) {
    if (lane_index() == 0) atomicAdd(word, -STORING);
    return false;
  }
  leave_and_await(word, STORING, [](u64* to, u64 change) { return add_release(to, change); });
  __threadfence();
  return true;
}
""",
    "cholesky/publisher.cuh": r"""// How one worker publishes and stores its strip of a diagonal tile.

// It is also a listener for `factor_tile`.
struct DiagonalPublisher {
  static constexpr bool PUBLISHES = true;

  const Turn& turn;
  const TileStrip& strip;
  int warp;
  bool wanted = has_readers(turn.args, turn.task);
  Slot* step = turn.operands(turn.task.row).diagonal_step(0);

  // A resident tile is factored where its readers look.
  template <int PARTS>
  DEVICE void put(int slot, const Operand<PARTS>& operand) const {
    if (!Variant::resident && wanted) publish(step[slot], unmistakable(operand));
  }

  DEVICE void solved(int p, const Rounded& right) {
    put(slot_of_strip(p, warp), right);
    turn.report(p);
    step += slots_in_step(p);
  }

  DEVICE void inverted(const Precise& inverse) const {
    stamp(turn, STEP + warp);
    put(INVERSE, inverse);
  }

  DEVICE void factored(const Precise& negated_lower) const {
    put(PIVOT_FRAGMENT, negated_lower);
    turn.report_by_lanes(warp);
  }

  template <class Own>
  DEVICE Entries eliminated(const Own& own) const {
    inverted(own.inverse());
    const Entries lower = own.lower();
    factored(Numerics::negated(Numerics::precise(lower)));
    return lower;
  }

  DEVICE void keep(int p, const Entries& fragment, bool left) const {
    if (STASHES && wanted)
      stash(p, fragment);
    else
      strip.store(p, fragment, left);
  }

  DEVICE void empty_stash() const {
    if (!STASHES || !wanted) return;
    turn.wait(turn.mailbox().published);
#pragma unroll 1
    for (int p = 0; p <= warp; ++p) strip.store(p, stashed(p), p < warp);
  }

  DEVICE void stash(int p, const Entries& fragment) const {
    each<Entries::PIECES>([&](int i) { place_in_stash(p, i) = fragment.piece(i); });
  }

  DEVICE Entries stashed(int p) const {
    Entries fragment;
    each<Entries::PIECES>([&](int i) { fragment.set_piece(i, place_in_stash(p, i)); });
    return fragment;
  }

  // Warp 0 may get here while the others still read the inbox, so its part of the stash lies at the far end.
  DEVICE Piece<Real>& place_in_stash(int p, int piece) const {
    return turn.shared.express.stash[triangle(WORKERS) - triangle(warp + 1) + p][piece][lane_index()];
  }
};
""",
    "cholesky/registers.cu": r"""// n <= SIZE <= 32. SIZE lanes own a matrix and hold a row each in registers; warps never wait for each other.
// Shared memory only transposes: coalesced pieces to rows on the way in, and back on the way out.
//
// Compile-time parameters: DOUBLE, SIZE, WARPS (per block), RESIDENT (blocks to fit on a multiprocessor),
// ALIGNED (rows start on 16 bytes), SHARED_BYTES, and those of flags.py.
#include "ptx/copies.cuh"
#include "ptx/memory.cuh"
#include "tile/layouts.cuh"
#include "tile/pivots.cuh"
#include "tile/sound.cuh"

using Real = Either<DOUBLE, double, float>;

constexpr int MATRICES = 32 / SIZE;
constexpr int PITCH = SIZE + PIECE<Real>;         // rows of neighbouring lanes fall in different banks
constexpr int WIDTH = ALIGNED ? PIECE<Real> : 1;  // entries that a lane moves at once
constexpr Real DOUBTFUL_SHARE =
    DOUBLE ? 0x1p-46 : 0x1p-17;  // of its diagonal entry, under which a pivot may be all rounding error
static_assert(SIZE % 4 == 0 && 32 % SIZE == 0);

using Staged = Real[MATRICES][SIZE * PITCH + SIZE];  // one warp's

struct Staging {
  Staged matrix[WARPS];
};
static_assert(sizeof(Staging) <= SHARED_BYTES);

struct Arguments {
  const Real* input;
  Real* output;
  int* info;
  u64 batch, n;
};

// A lane's share of the warp's matrices, in MOVES moves between global and shared memory. Both hold a matrix the same
// way round, so for one that lies by columns, read `row` as column and `column` as row.
struct Move {
  static constexpr int ACROSS = SIZE / WIDTH, DOWN = 32 / ACROSS;
  int matrix, row, column;

  DEVICE explicit Move(int i)
      : matrix((i * DOWN + lane_index() / ACROSS) / SIZE),
        row((i * DOWN + lane_index() / ACROSS) % SIZE),
        column(lane_index() % ACROSS * WIDTH) {}

  DEVICE bool inside(int matrices, int n) const { return matrix < matrices && row < n && column < n; }
  DEVICE bool reaches_lower_triangle() const { return READS_COLUMNS ? column + WIDTH > row : column <= row; }
  DEVICE int offset(int n) const { return (matrix * n + row) * n + column; }
  DEVICE Real* place(Staged& staged) const { return &staged[matrix][row * PITCH + column]; }
};
constexpr int MOVES = MATRICES * SIZE / Move::DOWN;

constexpr int HALF = 16;  // a matrix of 32 is eliminated in two halves, which reads a seventh less of shared memory

// Eliminates the 16 columns from `corner` on. This lane takes the row that is `down` from there, into `a`. The columns
// replace the first 16 rows of its `own` matrix.
template <bool EXACT>
DEVICE void eliminate_half(Real (&a)[HALF], Real* corner, int down, Real* own) {
  const Corner<Real> first = {corner[0], corner[place_of<READS_COLUMNS>(1, 0, PITCH)], corner[PITCH + 1]};
  const Real diagonal = corner[down * (PITCH + 1)];
  if constexpr (READS_COLUMNS)
    each<HALF>([&](int k) { a[k] = corner[k * PITCH + down]; });
  else
    each<HALF / PIECE<Real>>([&](int i) { load_piece(a + PIECE<Real> * i, corner + down * PITCH + PIECE<Real> * i); });
  __syncwarp();
  eliminate<SIZE, PITCH, 1, EXACT, EXACT>(a, diagonal, first, own);
}

// Subtracts the first half's columns from the square that trails them. A lane takes four entries of two rows.
DEVICE void update_trailing_square(Real* own) {
  const int down = HALF + lane_index() / 4 * 2, across = HALF + lane_index() % 4 * 4;
  const auto load_four = [](Real* to, const Real* from) {
    each<4 / PIECE<Real>>([&](int i) { load_piece(to + PIECE<Real> * i, from + PIECE<Real> * i); });
  };
  Real square[2][4];
  each<2>([&](int r) { load_four(square[r], own + (down + r) * PITCH + across); });
  each<HALF>([&](int k) {
    Real right[4];
    load_four(right, own + k * PITCH + across);
    each<8>(
        [&](int i) { square[i / 4][i % 4] = fma(-own[k * PITCH + down + i / 4], right[i % 4], square[i / 4][i % 4]); });
  });
  each<8 / PIECE<Real>>([&](int i) {
    const int r = PIECE<Real> * i / 4, c = PIECE<Real> * i % 4;
    piece_at(own + (down + r) * PITCH + across + c) = piece_of<Real>([&](int k) { return square[r][c + k]; });
  });
  __syncwarp();
}

// Writes 16 columns of a row from `left` on: `a` up to its entry `last`, and then zeros.
DEVICE void write_half(Real* own, int row, int left, const Real (&a)[HALF], int last) {
  const auto lower = [&](int k) { return k <= last ? a[k] : Real(0); };
  if constexpr (WRITES_COLUMNS)
    each<HALF>([&](int k) { own[(left + k) * PITCH + row] = lower(k); });
  else
    each<HALF / PIECE<Real>>([&](int i) {
      piece_at(own + row * PITCH + left + PIECE<Real> * i) =
          piece_of<Real>([&](int c) { return lower(PIECE<Real> * i + c); });
    });
}

// Factors a lane's `own` matrix where it lies. The quick way takes denormal pivots for zero, and returns whether any
// pivot has failed or all but cancelled.
template <bool EXACT>
DEVICE bool factor(Real* own, int n) {
  const int row = threadIdx.x % SIZE;
  const Real diagonal = own[row * (PITCH + 1)];
  Real a[HALF], b[HALF];
  eliminate_half<EXACT>(a, own, row, own);
  if constexpr (SIZE > HALF) {  // the first 16 lanes take the last rows
    update_trailing_square(own);
    eliminate_half<EXACT>(b, own + HALF * (PITCH + 1), row % HALF, own);
  }
  __syncwarp();
  write_half(own, row, 0, a, row);
  if constexpr (SIZE > HALF) write_half(own, row ^ HALF, HALF, b, row < HALF ? row : -1);
  __syncwarp();
  const Real root = own[row * (PITCH + 1)];
  const bool sound = root * root >= diagonal * DOUBTFUL_SHARE && is_sound(root);
  return !EXACT && __any_sync(ALL_LANES, row < n && !sound);
}

// With exact divisions. It works in shared memory, so that it takes no registers from the usual path.
DEVICE void factor_again(Real* matrix, const Real* input, int n) {
  const int row = lane_index();
  const auto at = [&](int i, int k) -> Real& { return matrix[place_of<WRITES_COLUMNS>(i, k, PITCH)]; };
#pragma unroll 4
  for (int i = 0; i < n; ++i)
    if (row <= i) at(i, row) = input[place_of<READS_COLUMNS>(i, row, n)];
  __syncwarp();
#pragma unroll 1
  for (int j = 0; j < n; ++j) {
    Real entry = at(row, j);
#pragma unroll 4
    for (int k = 0; k < j; ++k) entry = fma(-at(row, k), at(j, k), entry);
    const Divider<Real, true, true> divided(__shfl_sync(ALL_LANES, entry, j));
    at(row, j) = row < j ? 0 : divided(entry);
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) cholesky_registers(const Arguments args) {
  const int warp = warp_index(), n = args.n;
  const u64 first = (u64(blockIdx.x) * WARPS + warp) * MATRICES;
  if (first >= args.batch) return;
  const int matrices = args.batch - first < MATRICES ? args.batch - first : MATRICES;
  const Real* input = args.input + first * n * n;
  Real* output = args.output + first * n * n;
  Staged& staged = shared_memory<Staging>().matrix[warp];

  each<MOVES>([&](int i) {
    if (const Move move(i); move.inside(matrices, n) && move.reaches_lower_triangle())
      copy_async<sizeof(Real) * WIDTH>(move.place(staged), input + move.offset(n));
  });
  wait_for_copies();
  __syncwarp();

  // Only a warp with a single matrix tries the quick way first, so that no result depends on its neighbour.
  if (__builtin_expect(factor<(MATRICES > 1)>(staged[lane_index() / SIZE], n), 0)) factor_again(staged[0], input, n);

  if constexpr (INFO) {
    const int matrix = lane_index() / SIZE, row = lane_index() % SIZE;
    int failure = row < n && !is_sound(staged[matrix][row * (PITCH + 1)]) ? row : n;
#pragma unroll
    for (int bit = 1; bit < SIZE; bit *= 2) failure = min(failure, __shfl_xor_sync(ALL_LANES, failure, bit));
    if (row == 0 && matrix < matrices) args.info[first + matrix] = failure < n ? failure + 1 : 0;
  }

  // All reads come first, since each would otherwise queue behind other warps' eliminations in turn.
  Either<ALIGNED, Piece<Real>, Real> moved[MOVES];
  each<MOVES>([&](int i) { moved[i] = *reinterpret_cast<decltype(&*moved)>(Move(i).place(staged)); });
  each<MOVES>([&](int i) { store_if(Move(i).inside(matrices, n), output + Move(i).offset(n), moved[i]); });
}
""",
    "cholesky/residence.cuh": r"""// In a resident build a block takes a whole matrix of four tiles a side, and keeps its operands in shared memory. That
// stands in for the ring and for the workspace: no block waits for another, and L2 holds only the input and the output.

struct Residence {
  Step tiles[RESIDENT_TILES][TILE_STEPS];
  Slot diagonal[slots_before_step(TILE_STEPS)];
  Elimination<Numerics> elimination;

  // As IterationScratch. A diagonal tile is factored right where its readers look.
  DEVICE Slot& inverse(int p) { return diagonal[slots_before_step(p) + INVERSE]; }
  DEVICE Slot& pivot(int p) { return diagonal[slots_before_step(p) + PIVOT_FRAGMENT]; }
  DEVICE Slot* panel(int p) { return &pivot(p) + 1; }
};

// Whether its operands go where its own update has just read, so that all workers must have finished that.
DEVICE bool replaces_a_tile(const Task& task) { return task.row == RESIDENT_TILES - 1 && task.column > 0; }

struct NoRing {
  DEVICE void init(int) {}
};

// As a cursor in the ring: it takes a task's updates, and then the steps of the diagonal tile.
struct ResidentCursor {
  struct View {
    struct {
      const Step *right, *left[1];
    } slabs;
    const Slot* slots;
  };

  NoRing& ring;
  Residence* residence;
  int row = 0, column = 0, step = 0;

  DEVICE void start(Residence& of_block, const Task& task) {
    residence = &of_block, row = task.row, column = task.column, step = 0;
  }

  DEVICE View take() {
    const OperandRow left(reinterpret_cast<char*>(residence), row), right(left.start, column);
    const View view = {{right.slabs(step), {left.slabs(step)}}, right.diagonal_step(u32(step) % TILE_STEPS)};
    step += step < TILE_STEPS * column ? Slabs<Numerics, 1>::DEPTH : 1;
    return view;
  }

  DEVICE void release() { dawdle(); }
  DEVICE void release_after_wgmma(int = 0) { dawdle(); }
};
""",
    "cholesky/results.cuh": r"""// Where a worker stores the solved fragments of a tile below the diagonal.

// Writes a solved fragment in plain rows too, for the product that updates later panels. That sums four steps at
// a time in the tensor cores, small terms best first, and early columns tend to be the largest: so each four are
// reversed.
DEVICE void export_to_planes(const Turn& turn, int tile_row, int warp, int p, const Rounded& left) {
  const u64 padded = TILE * turn.args.tiles(), pitch = 2 * padded, plane = padded * pitch;
  char* row = turn.args.planes + turn.task.member * Rounded::PARTS * plane +
              (TILE * tile_row + 16 * warp + Entries::row(0)) * pitch +
              2 * (TILE * turn.task.column + 16 * (p ^ 3) + Entries::column(0));
  each<Rounded::PARTS>([&](int i) {
    const uint4& part = left.parts[i];
    *reinterpret_cast<uint2*>(row + i * plane) = make_uint2(part.x, part.z);
    *reinterpret_cast<uint2*>(row + i * plane + 2 * pitch) = make_uint2(part.y, part.w);
  });
}

// The same in e4m3, and divided by 128 to fit its range.
DEVICE void export_in_eight_bits(const Turn& turn, int tile_row, int warp, int p, const Rounded& left) {
  const u64 padded = TILE * turn.args.tiles();
  char* row = turn.args.planes + (turn.task.member * padded + TILE * tile_row + 16 * warp + Entries::row(0)) * padded +
              TILE * turn.task.column + 16 * p + Entries::column(0);
  const Entries x = Numerics::value(left) * Real(0x1p-7);
  each<2>([&](int half) {
    *reinterpret_cast<u32*>(row + Entries::row_offset(half) * padded) =
        pack_e4m3(x.at(half, 0), x.at(half, 1), x.at(half, 2), x.at(half, 3));
  });
}

DEVICE void keep_solved(const Turn& turn, int tile_row, const TileStrip& strip, int warp, int p, const Rounded& left) {
  if (Variant::planes && tile_row >= turn.args.end) {
    if constexpr (Variant::eight_bits)
      export_in_eight_bits(turn, tile_row, warp, p, left);
    else
      export_to_planes(turn, tile_row, warp, p, left);
  }
  strip.store(p, Numerics::value(left), true);
}
""",
    "cholesky/schedule.cuh": r"""// The order of a launch's tasks. `Dataflow.tickets` in dataflow.py counts them the same way.
//
// Columns of tiles are taken a band at a time, so that tasks which run together share operands in L2. A band goes
// line by line. Its top lines, where the pivot chain runs, are rows of single tiles. Further down, a variant may pair
// rows (tall) or columns (abreast): such a task loads three rows of operands for two tiles. The last bands may have no
// pairs. Tickets above the diagonal are blank.

struct Band {
  u32 left, width;     // its columns
  u32 singles, lines;  // its rows

  DEVICE Band(const Arguments& args, u32 left) : left(left) {
    const bool paired = left < u32(args.paired);
    const u32 rows = args.tiles() - left;
    width = Variant::abreast && !paired ? 1 : min(u32(args.band), u32(args.end) - left);
    const u32 pairs = Variant::tall && paired && rows > width ? (rows - width - 1) / 2 : 0;
    singles = Variant::abreast ? min(rows, width + 2) : rows - 2 * pairs, lines = rows - pairs;
  }

  // Tickets in each of the lower lines.
  DEVICE u32 across() const { return (width + WIDEST - 1) / WIDEST; }
  DEVICE u32 tickets() const { return lines * across() + singles * (width - across()); }
};

// A warp's place in the order. Its tickets only grow, so it walks on from the band of the last.
struct Schedule {
  const Arguments& args;
  u32 members;
  u32 left = args.first, passed = 0;  // that band, and a matrix's tickets before it
  u32 ticket = ~0u;                   // the last. A resident block draws all of a matrix's at once.
  u64 addend = Variant::joined && !SECOND && args.passes == BOTH_PASSES ? BUSY + STORING + 1 : 1;

  // A whole warp draws one task.
  DEVICE Task draw() {
    const u32 group = args.group, per_matrix = SECOND ? args.second_tickets : args.tickets;
#pragma unroll 1
    for (;;) {
      const bool in_hand = Variant::resident && ++ticket % per_matrix;
      if (!in_hand)
        ticket = draw_ticket(&args.control->passes[SECOND].tickets, Variant::resident ? per_matrix : addend);
      addend = 1;
      Task task = {-1, -1, 0, 0, 1, ticket};
      if (ticket >= members * per_matrix) return task;
      const u32 first = ticket / (group * per_matrix) * group, within = ticket - first * per_matrix;
      const u32 turns = min(members - first, group);
      task.member = first + within % turns;
      task.matrix = Variant::redo ? load_relaxed(args.redo_list + task.member) : task.member;
      if (locate(within / turns, task)) return task;
    }
  }

 private:
  // Finds the tiles at `position` in one matrix's order, unless that is blank.
  DEVICE bool locate(u32 position, Task& task) {
    if (position < passed) left = args.first, passed = 0;
    Band band(args, left);
#pragma unroll 1
    while (position - passed >= band.tickets()) passed += band.tickets(), band = Band(args, left += band.width);
    const int past_singles = position - passed - band.singles * band.width;
    const bool single = MOST_TILES == 1 || past_singles < 0;
    const u32 place = single ? position - passed : past_singles, across = single ? band.width : band.across();
    const u32 down = single ? place / across : band.singles + place / across * TALLEST;
    const u32 column = place % across * (single ? 1 : WIDEST);
    task.row = left + down, task.column = left + column;
    task.tiles = single ? 1 : TALLEST * min(u32(WIDEST), band.width - column);
    return down >= column;
  }
};

// One warp of each block calls this once the block has finished. The last to do so clears the control words.
DEVICE void depart(const Arguments& args, u32 members) {
  PassState& pass = args.control->passes[SECOND];
  if (!is_last_to_leave(&pass.departed)) return;
  uint4* states = reinterpret_cast<uint4*>(&row_state(args, 0, 0));
  for (u32 i = lane_index(); i < members * args.tiles(); i += 32) states[i] = uint4{};
  pass.departed = 0;
  if (lane_index() == 0) atomicAnd(&pass.tickets, -BUSY);
  if constexpr (Variant::redo) {
    for (u32 i = lane_index(); i < members; i += 32) args.control->redo_marks[args.redo_list[i]] = 0;
    args.control->redo_count = 0;
    if (lane_index() == 0) atomicAnd(&args.control->passes[0].tickets, ~FLAGGED);
  }
}
""",
    "cholesky/task.cuh": r"""// One task of a dataflow launch.

// Whether an update has left the launch's columns scaled: in the output, or with eight bits in `updated`.
DEVICE bool resumed(const Arguments& args) { return Variant::panels && args.first > 0; }

DEVICE RowState& row_state(const Arguments& args, int member, int row) {
  return args.control->rows(args.batch)[(SECOND * args.batch + member) * args.tiles() + row];
}

struct Task {
  int matrix;  // in the batch; negative when the tickets have run out
  int member;  // among the matrices of this launch
  int row, column;
  int tiles;  // one, or two in the way of the variant
  u32 ticket;

  DEVICE bool exists() const { return matrix >= 0; }
  DEVICE bool diagonal() const { return row == column; }
  DEVICE bool single() const { return MOST_TILES == 1 || tiles == 1; }
  DEVICE bool tall() const { return Variant::tall && !single(); }
  DEVICE bool abreast() const { return Variant::abreast && !single(); }
  DEVICE int last_row() const { return row + tall(); }
  DEVICE int last_column() const { return column + abreast(); }
};

// Whether any later tile reads this one.
DEVICE bool has_readers(const Arguments& args, const Task& task) { return task.column + 1 < args.tiles(); }

// A task on the pivot chain may hand its result on, and get its last operand, by express.
DEVICE bool on_chain(const Task& task) { return Variant::express && task.row <= task.column + 1; }
DEVICE bool writes_express(const Arguments& args, const Task& task) {
  return on_chain(task) && has_readers(args, task);
}

// In fast precision with express, single tiles near the diagonal are solved twice: first in a hurry, for their readers.
DEVICE bool hurries(const Arguments& args, const Task& task) {
  constexpr int NEAR = Variant::tall ? 2 : 4;  // rows in which a tile that has fallen behind can catch up
  const int below = task.row - task.column;
  return Variant::fast && Variant::express && task.single() && below > 0 &&
         (below <= NEAR || task.column >= int(args.calm));
}
DEVICE bool reads_express(const Arguments& args, const Task& task) {
  return (on_chain(task) || hurries(args, task)) && task.row > args.first;
}

// The steps of the updates that reach a task through the ring are those from the launch's first up to this one.
DEVICE int ring_steps_end(const Arguments& args, const Task& task) {
  return TILE_STEPS * (task.column - (task.diagonal() && reads_express(args, task)));
}
""",
    "cholesky/threads.cu": r"""// n = SIZE <= 8. Each thread factors whole matrices in its registers. A warp's matrices are one run of memory, which it
// copies to shared memory and back in coalesced pieces; warps never wait for each other.
//
// Compile-time parameters: DOUBLE, SIZE, TURNS (matrices for each thread), WARPS (per block), ALIGNED (the batch starts
// on 16 bytes), SHARED_BYTES, and those of flags.py.
#include "ptx/copies.cuh"
#include "tile/layouts.cuh"
#include "tile/pivots.cuh"
#include "tile/sound.cuh"

using Real = Either<DOUBLE, double, float>;

constexpr int ENTRIES = SIZE * SIZE, MATRICES = 32 * TURNS;
// A thread reads its matrix in units, and matrices lie an odd number of them apart, which is free of bank conflicts.
constexpr int UNIT = ENTRIES % PIECE<Real> == 0 ? PIECE<Real> : 1;
constexpr int PITCH = (ENTRIES / UNIT | 1) * UNIT;
constexpr int WIDTH = ALIGNED ? PIECE<Real> : 1;  // entries that a lane copies at once

template <int COUNT>
struct alignas(COUNT * sizeof(Real)) Run {
  Real entries[COUNT];
};

struct Staging {
  alignas(16) Real matrices[WARPS][MATRICES * PITCH];
};
static_assert(sizeof(Staging) <= SHARED_BYTES);

struct Arguments {
  const Real* input;
  Real* output;
  int* info;
  u64 batch;
};

template <int COUNT>
DEVICE void copy_entries(Real* to, const Real* from) {
  *reinterpret_cast<Run<COUNT>*>(to) = *reinterpret_cast<const Run<COUNT>*>(from);
}

// Calls `wide` or, at a ragged end, `narrow`, with the places in global and in shared memory of this lane's share.
template <class Wide, class Narrow>
DEVICE void for_each_move(int entries, Wide wide, Narrow narrow) {
  const auto staged = [](u32 at) { return at + at / ENTRIES * (PITCH - ENTRIES); };
#pragma unroll 4
  for (int at = WIDTH * lane_index(); at + WIDTH <= entries; at += 32 * WIDTH) wide(at, staged(at));
  const int last = entries - 1 - lane_index();
  if (lane_index() < entries % WIDTH) narrow(last, staged(last));
}

// Returns LAPACK's `info`.
DEVICE int factor(Real* matrix) {
  alignas(16) Real given[ENTRIES], result[ENTRIES];
  each<ENTRIES / UNIT>([&](int i) { copy_entries<UNIT>(given + UNIT * i, matrix + UNIT * i); });
  const auto a = [&](int i, int k) -> Real& { return given[place_of<READS_COLUMNS>(i, k, SIZE)]; };
  const auto l = [&](int i, int k) -> Real& { return result[place_of<WRITES_COLUMNS>(i, k, SIZE)]; };
  int info = 0;
  each<SIZE>([&](int j) {
    const Divider<Real, true, true> divided(a(j, j));
    if (info == 0 && !is_sound(divided.root)) info = j + 1;
    each<SIZE>([&](int i) { l(i, j) = i < j ? 0 : i == j ? divided.root : divided(a(i, j)); });
    each<ENTRIES>([&](int at) {
      const int i = at / SIZE, k = at % SIZE;
      if (j < k && k <= i) a(i, k) = fma(-l(i, j), l(k, j), a(i, k));
    });
  });
  each<ENTRIES / UNIT>([&](int i) { copy_entries<UNIT>(matrix + UNIT * i, result + UNIT * i); });
  return info;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) cholesky_threads(const Arguments args) {
  const u64 first = (u64(blockIdx.x) * WARPS + warp_index()) * MATRICES;
  if (first >= args.batch) return;
  const int matrices = args.batch - first < MATRICES ? args.batch - first : MATRICES;
  const Real* input = args.input + first * ENTRIES;
  Real* output = args.output + first * ENTRIES;
  Real* staged = shared_memory<Staging>().matrices[warp_index()];

  for_each_move(
      matrices * ENTRIES, [&](int at, int place) { copy_async<WIDTH * sizeof(Real)>(staged + place, input + at); },
      [&](int at, int place) { copy_async<sizeof(Real)>(staged + place, input + at); });
  wait_for_copies();
  __syncwarp();
  for (int matrix = lane_index(); matrix < matrices; matrix += 32) {
    const int info = factor(staged + matrix * PITCH);
    if (INFO) args.info[first + matrix] = info;
  }
  __syncwarp();
  for_each_move(
      matrices * ENTRIES, [&](int at, int place) { copy_entries<WIDTH>(output + at, staged + place); },
      [&](int at, int place) { output[at] = staged[place]; });
}
""",
    "cholesky/timeline.cuh": r"""// In a debug build, each task records when it reached these points. tools/timeline.py draws them.

enum Stamp { WHERE, STARTED, LOADED, ACCUMULATED, STEP, PUBLISHED = STEP + TILE_STEPS, FINISHED, STAMP_COUNT };

DEVICE void stamp(const Turn& turn, int event, bool here = true) {
  const Task& task = turn.task;
  if (Variant::stamps && here && lane_index() == 0)
    turn.args.stamps[u64(task.ticket) * STAMP_COUNT + event] =
        event == WHERE ? u64(task.tiles) << 48 | u64(blockIdx.x) << 32 | task.row << 16 | task.column : nanoseconds();
}
""",
    "cholesky/turn.cuh": r"""// A dataflow block's shared memory, and a warp's view of the task in hand.

using TileStrip = Strip<Real, Variant::aligned, Variant::reads_columns, Variant::writes_columns>;

// What the loader finds out for the workers while their loads are under way.
struct Briefing {
  bool failed;                                                                // the wait for an express writer ran out
  alignas(16) Real row_scales[TALLEST * TILE], column_scales[WIDEST * TILE];  // the latter are ones once `resumed`
  Real diagonal[sizeof(Real) == 8 ? TILE : 1];                                // scaled, for row_squares.cuh

  // For the guard, and from the workers back to it.
  float least_scale;
  float2 tallies[WORKERS];
  PhaseBarrier tallied;
  alignas(16) float column_weights[2 * TILE];  // a diagonal tile has one half of them, and its weakest pivots

  DEVICE float& weakest_pivot(int row) { return column_weights[TILE + row]; }
};

// Steps of the rows of tiles that a task multiplies, or one step of a diagonal tile.
union Stage {
  Slabs<Numerics, TALLEST> slabs;
  Slot slots[Variant::abreast ? sizeof(SlabsAbreast) / sizeof(Slot) : MOST_SLOTS];
};

// Where products are issued, that ring carries only their slabs, and this one the steps of diagonal tiles.
struct SolveStage {
  Slot slots[MOST_SLOTS];
};
using StageRing = Ring<Stage, Variant::stages, FAST_BY_LANES>;
using Rings = Either<Variant::issued, IssuedRings<StageRing, Ring<SolveStage, 6>, TALLEST>, StageRing>;

DEVICE constexpr int triangle(int rows) { return rows * (rows + 1) / 2; }

// Stores would slow a diagonal tile's chain, so its output waits in a stash. Doubles leave no room for one.
constexpr bool STASHES = Variant::express && sizeof(Real) == 4;

// Fast precision stashes a fragment from before and after its solve, all but the last two of each strip.
struct Unsettled {
  float4 given[2][32];
  StoredOperand<1> solved;
};

union ExpressScratch {
  Inbox inbox;
  Unsettled unsettled[Variant::fast ? triangle(WORKERS - 2) : 1];
  Piece<Real> stash[STASHES ? triangle(WORKERS) : 1][Entries::PIECES][32];
};

struct Shared {
  Either<Variant::resident, NoRing, Rings> ring;
  union {
    Either<Variant::resident, Residence,
           Either<Variant::fast, IterationScratch<Numerics, WORKERS>, DiagonalScratch<Numerics, WORKERS>>>
        diagonal;
    PairedSums pairs;
  };
  TileStrip::Sorter sorters[WORKERS];
  Mailbox<Task, Briefing> mailboxes[2];
  bool flagged;            // whether a second pass must follow
  ExpressScratch express;  // last, so that other variants can leave it out
};

// A second pass lies a little further on, since racecheck cannot follow a barrier that is set up twice in one place.
constexpr int PASS_OFFSET = 1024 * SECOND;
DEVICE Shared& memory_of_pass() { return *reinterpret_cast<Shared*>(&shared_memory<char>() + PASS_OFFSET); }
static_assert(PASS_OFFSET + sizeof(Shared) - !Variant::express * sizeof(ExpressScratch) <= Variant::shared_bytes);

using RingCursor = Either<Variant::resident, ResidentCursor, Cursor<Rings>>;

struct Turn : Turns<Task, Briefing> {
  const Arguments& args;
  Shared& shared;

  DEVICE Turn(const Arguments& args, Shared& shared) : Turns{shared.mailboxes}, args(args), shared(shared) {}

  DEVICE OperandRow operands(int row) const {
    if (Variant::resident) return OperandRow(reinterpret_cast<char*>(&shared.diagonal), row);
    return OperandRow(args.operands, task.member, args.tiles(), row);
  }
  DEVICE RowState& state(int row) const { return row_state(args, task.member, row); }
  template <bool COLUMNS>
  DEVICE u64 offset(int row, int column) const {
    return (task.matrix * args.n + (COLUMNS ? column : row)) * args.n + (COLUMNS ? row : column);
  }
  DEVICE Real given(int row, int column) const {
    return __ldg(args.input + offset<Variant::reads_columns>(row, column));
  }
  DEVICE TileStrip strip_at(int top, int left) const {
    return TileStrip(args.output + offset<Variant::writes_columns>(top, left), args.n, top, left, shared.sorters);
  }
  DEVICE Real* omitted_of(int warp) const {
    constexpr int NOTES = 4 * sizeof(Real);  // for a strip
    return reinterpret_cast<Real*>(args.notes) + (u64(task.member) * args.tiles() + task.row) * (WORKERS * NOTES) +
           NOTES * warp;
  }
  DEVICE Real shift() const { return args.shifts[task.matrix]; }
  DEVICE void ask_for_redo() const { request_redo(args.control, args.redo_list, task.matrix); }
};
""",
    "cholesky/update.cu": r"""// The update between panels, on Hopper: `Update` in engines/panels.py says what it computes. It reads the dataflow
// kernel's own operands, so the panels write no planes.
//
// Persistent clusters of two blocks take the patches that reach the lower triangle in turn, row by row. A patch is two
// tiles tall, a row for each block, and ACROSS tiles wide. Both blocks need its columns' operands, so each loader
// fetches half of those for both, and refills a stage only when both have emptied it. Clusters never wait for each
// other.
//
// Compile-time parameters: FAST, ALIGNED (rows start on 16 bytes), STAGES and SHARED_BYTES.
#include "cholesky/protocol.cuh"
#include "flow/ring.cuh"
#include "numerics/halves.cuh"
#include "product/laps.cuh"
#include "ptx/cluster.cuh"
#include "ptx/warpgroup.cuh"
#include "tile/diagonal.cuh"
#include "tile/strip.cuh"

using Numerics = Either<FAST, FastNumerics, FullNumerics<false>>;
using Rounded = Numerics::Rounded;
using TileStrip = Strip<float, ALIGNED>;

struct Variant {
  static constexpr bool resident = false;
};
#include "cholesky/operands.cuh"

constexpr int ACROSS = FAST ? 2 : 1;  // full precision keeps two more sums beside each entry
constexpr int DEPTH = 4;              // steps in a stage

struct Arguments {
  const float* input;
  float* output;
  char* operands;
  Control* control;
  u64 batch, n;
  u64 first, end;  // columns of tiles
  u64 patches;     // in one matrix

  DEVICE int tiles() const { return (u32(n) + TILE - 1) / TILE; }
  DEVICE int stages() const { return TILE_STEPS / DEPTH * int(first); }  // for one patch
};

struct Stage {
  Step left[DEPTH], right[DEPTH * ACROSS];
};

struct Shared {
  Stage stages[STAGES];
  PhaseBarrier filled[STAGES], emptied[STAGES];
  TileStrip::Sorter sorters[WORKERS];
  alignas(16) float scales[2][(1 + ACROSS) * TILE];  // of the rows and then the columns, for patches in turn
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A block's row of a patch. Its tiles may lie above the diagonal, or past the panel or the matrix.
struct Patch {
  int matrix, row, column;
};

// Calls `visit(patch)` for this block's. `update_patches` in update.py counts them the same way.
template <class Visit>
DEVICE void for_patches(const Arguments& args, Visit visit) {
  const int first = args.first, widest = (int(args.end) - first + ACROSS - 1) / ACROSS;
#pragma unroll 1
  for (u32 ticket = blockIdx.x / 2; ticket < args.batch * args.patches; ticket += gridDim.x / 2) {
    const int matrix = ticket / u32(args.patches);
    if (FAST && args.control->redo_marks[matrix]) continue;
    int place = ticket - matrix * u32(args.patches), line = 0;
#pragma unroll 1
    for (int length = 2 / ACROSS; length < widest && place >= length; length += 2 / ACROSS) place -= length, ++line;
    const int row = first + 2 * (line + place / widest) + blockIdx.x % 2;
    visit(Patch{matrix, row, first + ACROSS * (place % widest)});
  }
}

// The zeros that mirror a block's tiles, a few rows with each stage. Memory has time for them here, and none in a
// panel.
struct Mirror {
  static constexpr int WIDTH = ALIGNED ? 4 : 1;
  float* to;
  int n, room, rows, share;  // `room` is from this lane's first entry to the end of the row

  DEVICE Mirror(const Arguments& args, const Patch& patch) : n(args.n), share(ACROSS * TILE / args.stages() + 1) {
    const int place = TILE * patch.row + WIDTH * lane_index();
    to = args.output + (patch.matrix * args.n + TILE * patch.column) * args.n + place;
    room = n - place, rows = TILE * min(min(patch.row, int(args.end)) - patch.column, ACROSS);
  }

  DEVICE void write_share() {
#pragma unroll 1
    for (int count = min(share, rows); count > 0; --count, --rows, to += n)
      each<TILE / 32 / WIDTH>([&](int k) {
        if constexpr (ALIGNED)
          store_once_if(room > 0, to, float4{});
        else
          store_if(room > 32 * k, to + 32 * k, 0.0f);
      });
  }
};

DEVICE void run_loader(const Arguments& args, Shared& shared) {
  const int rank = blockIdx.x % 2;
  RingPlace<STAGES> place;
  for_patches(args, [&](const Patch& patch) {
    const auto steps_of = [&](int row) {
      return OperandRow(args.operands, patch.matrix, args.tiles(), min(row, args.tiles() - 1)).slabs(0);
    };
    // This block sends every other slab of `right`: one of the two columns, or of each two steps.
    const Step *left = steps_of(patch.row),
               *right = FAST ? steps_of(patch.column + rank) : steps_of(patch.column) + rank;
    Mirror mirror(args, patch);
#pragma unroll 1
    for (int count = args.stages(); count > 0; --count, left += DEPTH, right += DEPTH, place.next()) {
      mirror.write_share();
      Stage& stage = shared.stages[place.index];
      PhaseBarrier& filled = shared.filled[place.index];
      shared.emptied[place.index].wait(place.lap ^ 1);
      dawdle();
      if (!elected()) continue;
      bulk_copy(stage.left, left, sizeof(stage.left), filled);
      each<DEPTH * ACROSS / 2>(
          [&](int i) { bulk_copy_to_pair(stage.right + 2 * i + rank, right + 2 * i / ACROSS, sizeof(Step), filled); });
      bulk_commit(sizeof(Stage), filled);
    }
  });
  // The block must outlive the other's last arrivals.
  each<STAGES>([&](int) { shared.emptied[place.index].wait(place.lap ^ 1), place.next(); });
}

// The workers' end of the ring.
struct Multiplier {
  Shared& shared;
  u32 half;  // where this warpgroup's rows start in a slab
  RingPlace<STAGES> place = {};

  // Places are counted in 16 bytes.
  static constexpr u32 PART = sizeof(Slab<1>) / 16, STEP = sizeof(Step) / 16, RIGHT = DEPTH * STEP;

  DEVICE u32 take() {
    shared.filled[place.index].wait(place.lap);
    const u32 stage = shared_address(shared.stages + place.index) / 16 % (1 << 14);
    place.next();
    return stage;
  }

  DEVICE void release(int older = 0) {
    arrive_in_both(shared.emptied[place.before(1 + older)]);
    dawdle();
  }

  // In fast precision the tensor cores add to the strip itself.
  DEVICE void subtract(Floats (&strip)[2 * TILE_STEPS], int stages) {
    pin_all(strip);
#pragma unroll 1
    for (int count = 0; count < stages; ++count) {
      const u32 stage = take();
      warpgroup_begin();
      each<DEPTH>(
          [&](int k) { wide_warpgroup_mma(strip[0].v, stage + half + k * STEP, stage + RIGHT + 2 * k * STEP); });
      warpgroup_commit();
      warpgroup_wait<1>();
      if (count > 0) release(1);
    }
    warpgroup_wait<0>();
    pin_all(strip);
    release();
  }

  // The factor for a stage's truncations, as TRUNCATION in engines/panels.py. A sum that ends in three zeros is taken
  // to be exact, and stays so.
  static DEVICE float amends_for(float sum) { return __float_as_uint(sum) & 7 ? 1 + 0x1p-23f : 1; }

  // In full precision a stage is summed apart. Small terms go first, and early columns tend to be the largest.
  DEVICE void subtract(Floats (&strip)[TILE_STEPS], int stages) {
    Floats terms[TILE_STEPS] = {};
    in_laps<1024 / 16 / DEPTH>(strip, stages, [&] {
      const u32 stage = take(), left = stage + half, right = stage + RIGHT;
      float* sums = terms[0].v;
      pin_all(terms);
      warpgroup_begin();
      warpgroup_mma<false>(sums, left + PART, right);
      each<DEPTH - 1>([&](int k) { warpgroup_mma<true>(sums, left + (k + 1) * STEP + PART, right + (k + 1) * STEP); });
      each<DEPTH>([&](int k) { warpgroup_mma<true>(sums, left + k * STEP, right + k * STEP + PART); });
      each<DEPTH>(
          [&](int k) { warpgroup_mma<true>(sums, left + (DEPTH - 1 - k) * STEP, right + (DEPTH - 1 - k) * STEP); });
      warpgroup_commit();
      warpgroup_wait<0>();
      pin_all(terms);
      release();
      each<8 * TILE_STEPS>([&](int i) {
        float& entry = strip[i / 8].v[i % 8];
        entry = fma(sums[i], amends_for(sums[i]), entry);
      });
    });
  }
};

DEVICE void run_worker(const Arguments& args, Shared& shared, int warp) {
  Multiplier multiplier{shared, warp / 4 * Multiplier::PART / 2};
  const int n = args.n;
  u32 turn = 0;
  for_patches(args, [&](const Patch& patch) INLINED {
    const u64 matrix = patch.matrix * args.n * args.n;
    const int top = TILE * patch.row + 16 * warp, left = TILE * patch.column;
    const auto scale_of = [&](int index) {
      return Numerics::scale_for(__ldg(args.input + matrix + min(index, n - 1) * (args.n + 1)));
    };
    float* scales = shared.scales[turn++ % 2];
    const float of_row = scale_of(top + lane_index() % 16), of_column = scale_of(left + threadIdx.x % (ACROSS * TILE));

    const auto share_scales = [&] {
      if (lane_index() < 16) scales[16 * warp + lane_index()] = of_row;
      if (threadIdx.x < ACROSS * TILE) scales[TILE + threadIdx.x] = of_column;
      barrier_sync(TASK_STARTED, 32 * WORKERS);
    };
    const u64 corner = matrix + top * args.n + left;
    TileStrip strip(args.output + corner, n, top, left, shared.sorters);
    Floats sums[ACROSS * TILE_STEPS] = {};
    const auto store = [&](int tile) {
      if (patch.column + tile <= min(patch.row, int(args.end) - 1))
        each<TILE_STEPS>([&](int q) { strip.store_scaled(TILE_STEPS * tile + q, sums[TILE_STEPS * tile + q]); });
    };

    // With registers for a third tile, the first loads during the products, and the second while the first is stored.
    if constexpr (FAST && ALIGNED) {
      Floats given[TILE_STEPS];
      strip.load(given, args.input + corner);
      multiplier.subtract(sums, args.stages());
      share_scales();
      each<ACROSS>([&](int tile) {
        strip.scale(given, scales + 16 * warp, scales + TILE + TILE * tile);
        each<TILE_STEPS>([&](int q) { sums[TILE_STEPS * tile + q] = sums[TILE_STEPS * tile + q] + given[q]; });
        pin_all(sums);
        const auto load = [&](int q) { strip.load(given[q], TILE_STEPS + q, args.input + corner); };
        if (tile == 0) each<TILE_STEPS - 2>(load);
        store(tile);
        if (tile == 0) load(TILE_STEPS - 2), load(TILE_STEPS - 1);  // these would spill
      });
    } else {
      strip.load(sums, args.input + corner);
      share_scales();
      strip.scale(sums, scales + 16 * warp, scales + TILE);
      multiplier.subtract(sums, args.stages());
      each<ACROSS>(store);
    }
  });
}

extern "C" __global__ IN_PAIRS void __launch_bounds__(BLOCK_THREADS, 1) cholesky_update(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index();
  if (lane_index() == 0 && warp < STAGES) shared.filled[warp].init(1), shared.emptied[warp].init(2 * WORKERS);
  __syncthreads();
  arrive_in_pair();
  wait_in_pair();
  take_role<64>(
      warp, [&](int worker) INLINED { run_worker(args, shared, worker); },
      [&](int helper) INLINED {
        if (helper == 0) run_loader(args, shared);
      });
}
""",
    "cholesky/variant.cuh": r"""// The variant of dataflow.cu that is being compiled. Its plan sets these macros. A SECOND pass is a redo.

using Numerics = Either<DOUBLE, LongRowNumerics, Either<FAST && !SECOND, FastNumerics, FullNumerics<FOUR_PRODUCTS>>>;
using Product = Either<TENSOR_MEMORY, TensorMemoryProduct<Numerics>,
                       Either<WARPGROUPS, WarpgroupProduct<Numerics>, WarpProduct<Numerics>>>;

struct Variant {
  static constexpr bool fast = FAST && !SECOND;        // single fp16 products, under a guard
  static constexpr bool redo = REDO || SECOND;         // only the matrices on the redo list
  static constexpr bool joined = JOINED;               // the launch may have both passes
  static constexpr bool shifted = SHIFTED;             // the caller's shift is added to each matrix's diagonal
  static constexpr bool panels = PANELS;               // only some columns of tiles
  static constexpr bool planes = PLANES;               // which also go to the planes (results.cuh)
  static constexpr bool express = EXPRESS;             // a shorter pivot chain (express.cuh)
  static constexpr bool tall = TALL && !SECOND;        // tasks of two tiles, one below the other (schedule.cuh)
  static constexpr bool abreast = ABREAST && !SECOND;  // or side by side
  static constexpr bool resident = RESIDENT;           // a block takes a whole matrix (residence.cuh)
  static constexpr bool aligned = ALIGNED;             // rows start on 16 bytes
  static constexpr bool stamps = STAMPS && !SECOND;    // record a timeline (timeline.cuh)
  // As in flags.py.
  static constexpr bool info = INFO, reads_columns = READS_COLUMNS, writes_columns = WRITES_COLUMNS,
                        in_place = IN_PLACE;
  static constexpr int stages = SECOND ? SECOND_STAGES : STAGES;  // the ring's length
  static constexpr int shared_bytes = SHARED_BYTES;
  static constexpr bool issued = TENSOR_MEMORY;   // a helper warp starts the products (issuer.cuh)
  static constexpr bool eight_bits = EIGHT_BITS;  // the plane of a fast panel is in e4m3
};

using Entries = Fragment<Real>;
using Rounded = Numerics::Rounded;
using Precise = Numerics::Precise;
using Omitted = Numerics::Omitted;

constexpr bool FAST_BY_LANES = Variant::fast && Product::OPERANDS_IN_REGISTERS;  // that is, by mma.sync
constexpr int TALLEST = 1 + Variant::tall, WIDEST = 1 + Variant::abreast, MOST_TILES = TALLEST * WIDEST;
static_assert(MOST_TILES <= 1 + Variant::fast, "only fast precision has the registers for two tiles");
""",
    "cholesky/warp.cu": r"""// 48 < n <= 64 in float32, with rows that start on 16 bytes. One warp holds a whole lower triangle as fragments, and
// takes the steps of tile/diagonal.cuh alone, to the same bits. That needs no barriers, and a quarter fewer
// instructions than a block.
//
// Compile-time parameters: WARPS (per block), RESIDENT (blocks to fit on a multiprocessor), SHARED_BYTES, and those of
// flags.py.
#include "numerics/halves.cuh"
#include "tile/diagonal.cuh"
#include "tile/strip.cuh"

using Numerics = FullNumerics<true>;
using MatrixStrip = Strip<float, true, READS_COLUMNS, WRITES_COLUMNS>;

constexpr int STRIPS = 4;

struct Scratch {
  Elimination<Numerics> elimination;
  alignas(16) float backup[256], scales[16 * STRIPS];
};
static_assert(WARPS * sizeof(Scratch) <= SHARED_BYTES);

struct Arguments {
  const float* input;
  float* output;
  int* info;
  u64 batch, n;
};

// Calls `visit(i)` for the strips from `first` on.
template <class Visit>
DEVICE void strips_from(int first, Visit visit) {
  each<STRIPS>([&](int i) INLINED {
    if (i >= first) visit(i);
  });
}

// The same with `visit(i, q)`, for the fragments of the lower triangle from step `first` on.
template <class Visit>
DEVICE void fragments_from(int first, Visit visit) {
  strips_from(first, [&](int q) INLINED { strips_from(q, [&](int i) INLINED { visit(i, q); }); });
}

struct Triangle {
  Scratch& scratch;
  MatrixStrip strips[STRIPS];
  Floats fragments[STRIPS][STRIPS];  // by strip and step; those above the diagonal take no registers
  bool repeating = false;            // whether the errors of approximate roots would repeat in the next pivots

  DEVICE void load(const float* input, float* output, int n) {
    each<STRIPS>([&](int i) {
      strips[i] = MatrixStrip(output + place_of<WRITES_COLUMNS>(16 * i, 0, n), n, 16 * i, 0, nullptr);
      each<STRIPS>([&](int q) {
        if (q <= i) strips[i].load(fragments[i][q], q, input + place_of<READS_COLUMNS>(16 * i, 0, n));
      });
    });
  }

  DEVICE void scale() {
    fragments_from(0, [&](int i, int q) {
      fragments[i][q] = strips[i].sorted(fragments[i][q]);
      if (i == q && lane_index() % 4 == lane_index() / 8)
        each<2>([&](int half) {
          scratch.scales[16 * i + Floats::row(half)] = Numerics::scale_for(on_diagonal(fragments[i][i], half));
        });
    });
    __syncwarp();
    fragments_from(0, [&](int i, int q) {
      fragments[i][q] = strips[i].scaled(fragments[i][q], scratch.scales + 16 * i, scratch.scales + 16 * q);
    });
  }

  DEVICE void eliminate(int p) {
    __syncwarp();
    scratch.elimination.prepare();
    if (__builtin_expect(scratch.elimination.factor<1>(fragments[p][p], scratch.backup, repeating), 0))
      scratch.elimination.factor_exactly(scratch.backup);
  }

  DEVICE void finish_step(int p) {
    const Elimination<Numerics>& pivots = scratch.elimination;
    const Split inverse = pivots.inverse();
    Split b[STRIPS], left[STRIPS];
    strips_from(p + 1, [&](int i) { b[i] = Numerics::right_hand_side(fragments[i][p]); });
    strips_from(p + 1, [&](int i) INLINED {
      if (i == p + 1) repeating = Numerics::repeats_errors(b[i]);
      left[i] =
          Numerics::rounded(Numerics::solve(fragments[i][p], b[i], inverse, [&] { return pivots.negated_lower(); }));
    });
    fragments_from(p + 1, [&](int i, int q) {
      const Split right = Numerics::negated(left[q]);
      fragments[i][q] = i == p + 1 ? Numerics::updated_promptly(fragments[i][q], left[i], right)
                                   : Numerics::updated(fragments[i][q], left[i], right);
    });
    strips[p].store(p, pivots.lower(), false);
    strips_from(p + 1, [&](int i) { strips[i].store(p, Numerics::value(left[i]), true), strips[p].store_zero(i); });
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) cholesky_warp(const Arguments args) {
  const int warp = warp_index(), row = lane_index() % 16, n = args.n;
  const u64 matrix = u64(blockIdx.x) * WARPS + warp;
  if (matrix >= args.batch) return;
  Triangle triangle{shared_memory<Scratch[WARPS]>()[warp]};
  triangle.load(args.input + matrix * n * n, args.output + matrix * n * n, n);
  triangle.scale();
  u32 failure = n;
  each<STRIPS>([&](int p) INLINED {
    triangle.eliminate(p);
    if (INFO && !is_sound(triangle.scratch.elimination.diagonal(row))) failure = min(failure, u32(16 * p + row));
    triangle.finish_step(p);
  });
  if constexpr (INFO) {
    failure = __reduce_min_sync(ALL_LANES, failure);
    if (lane_index() == 0) args.info[matrix] = failure < n ? failure + 1 : 0;
  }
}
""",
    "cholesky/wide.cu": r"""// 128 < n <= 256, in float32. One block factors one matrix, in two rounds of half the columns each.
//
// The first round has a warp for every strip. The UPPER ones factor their square, and the lower ones solve their strips
// against it and leave the results in shared memory. An upper warp that has had its turn on the chain then takes a
// strip of the remaining square, and subtracts those results as they come. In the second round they factor that square.
//
// Compile-time parameters: UPPER (half the strips, rounded up), RESIDENT (blocks to fit on a multiprocessor), ALIGNED
// (rows start on 16 bytes), SHARED_BYTES, and those of flags.py.
#include "numerics/halves.cuh"
#include "tile/beneath.cuh"
#include "tile/strip.cuh"
#include "tile/trailing.cuh"

using Numerics = FullNumerics<true>;
using MatrixStrip = Strip<float, ALIGNED, READS_COLUMNS, WRITES_COLUMNS>;

struct Shared {
  DiagonalScratch<Numerics, UPPER> squares[2];
  MatrixStrip::Sorter sorters[2 * UPPER];
  alignas(16) float scales[32 * UPPER];
  SolvedStrips<Numerics, UPPER> beneath;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  const float* input;
  float* output;
  int* info;
  u64 n;
};

extern "C" __global__ void __launch_bounds__(64 * UPPER, RESIDENT) cholesky_wide(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int strips = (int(args.n) + 15) / 16, lower = strips - UPPER;
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    const int warp = warp_index();
    if (round == 1 && warp >= lower) return;
    const int left = 16 * UPPER * round, top = left + 16 * warp;
    // The term is always zero. Without it, addresses would be made ahead of the loop, and spill.
    const int n = args.n + (warp >> 5);
    const float* input = args.input + u64(blockIdx.x) * (n * n);
    float* output = args.output + u64(blockIdx.x) * (n * n);
    const float diagonal = round == 0 && threadIdx.x < n ? __ldg(input + threadIdx.x * (n + 1)) : 1;
    auto& square = shared.squares[round];
    Floats fragments[UPPER];
    MatrixStrip strip(output + place_of<WRITES_COLUMNS>(top, left, n), n, top, left, shared.sorters);
    strip.load(fragments, input + place_of<READS_COLUMNS>(top, left, n));
    if (warp < UPPER) square.eliminations[warp].prepare();
    if (round == 0) {
      if (threadIdx.x < 32 * UPPER) shared.scales[threadIdx.x] = Numerics::scale_for(diagonal);
      shared.beneath.init(warp, lower);
      __syncthreads();
    }
    strip.scale(fragments, shared.scales + top, shared.scales + left);
    const auto keep = [&](int p, const Floats& fragment, bool left) { strip.store(p, fragment, left); };
    if (warp >= UPPER) {
      solve_beneath_tile(fragments, square, strips, [&](int p, const Split& x) {
        shared.beneath.share(p, warp - UPPER, x);
        keep(p, Numerics::value(x), true);
      });
      return;
    }
    if (round == 1) shared.beneath.subtract_from(fragments, warp);
    factor_tile(fragments, {}, square, warp, round ? lower : strips, Keeper(keep));
    strip.store_zeros(warp + 1, round ? lower : strips);
  }
  if (INFO && warp_index() == lower - 1) {  // it had the last strip
    int failure = shared.squares[0].first_failure(16 * UPPER);
    if (failure == 16 * UPPER) failure += shared.squares[1].first_failure(args.n - 16 * UPPER);
    if (lane_index() == 0) args.info[blockIdx.x] = failure < args.n ? failure + 1 : 0;
  }
}
""",
    "cholesky/worker.cuh": r"""// The dataflow algorithm, as the eight worker warps see it.

DEVICE void add_to_diagonal(Entries (&fragments)[TILE_STEPS], const Turn& turn, int warp) {
  each<2>([&](int half) {
    const Real scale = turn.briefing().row_scales[16 * warp + Entries::row(half)], shift = turn.shift() * scale * scale;
    each<4 * TILE_STEPS>([&](int i) {
      if (i / 4 == warp && Entries::column(i % 4) == Entries::row(half)) fragments[i / 4].at(half, i % 4) += shift;
    });
  });
}

// The entries are in fp16, over 2^15, in rows as long as the panel is wide.
DEVICE void load_updated(Entries (&fragments)[TILE_STEPS], const Turn& turn, int top, int left) {
  const Arguments& args = turn.args;
  const int first = TILE * args.first, pitch = 2 * (TILE * args.end - first);
  const u64 row = u64(turn.task.member) * (TILE * args.tiles() - first) + top - first + Entries::row(0);
  const char* from = args.updated + row * pitch + 2 * (left - first + Entries::column(0));
  each<2 * TILE_STEPS>([&](int i) {
    const uint2 four = __ldcs(reinterpret_cast<const uint2*>(from + Entries::row_offset(i % 2) * pitch + i / 2 * 32));
    const float2 one = unpack_halves(four.x), other = unpack_halves(four.y);
    const float entries[4] = {one.x, one.y, other.x, other.y};
    each<4>([&](int c) { fragments[i / 2].at(i % 2, c) = entries[c] * 0x1p15f; });
  });
}

// A worker's strips of a task that is HEIGHT tiles tall. Tasks on the diagonal or on the chain are single tiles.
// The numerics are a parameter, so that only one precision's branches are compiled.
template <int HEIGHT, class Numerics, class Cursor>
DEVICE void work(const Turn& turn, Cursor& cursor, int warp) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  const Briefing& briefing = turn.briefing();
  Shared& shared = turn.shared;
  const bool diagonal = HEIGHT == 1 && task.diagonal(), chained = HEIGHT == 1 && on_chain(task);
  const bool hurried = HEIGHT == 1 && hurries(args, task), in_halves = Variant::eight_bits && resumed(args);

  // Load A[row][column], and use the wait to get ready.
  Entries fragments[HEIGHT][TILE_STEPS];
  TileStrip strips[HEIGHT];
  each<HEIGHT>([&](int h) {
    const int top = TILE * (task.row + h) + 16 * warp, left = TILE * task.column;
    strips[h] = turn.strip_at(top, left);
    if (in_halves)
      load_updated(fragments[h], turn, top, left);
    else
      strips[h].load(fragments[h],
                     (resumed(args) ? args.output : args.input) + turn.offset<Variant::reads_columns>(top, left));
  });
  if (chained && writes_express(args, task)) {
    if (diagonal)
      mark_diagonal_results(turn.operands(task.row), warp);
    else
      mark_solved_results(turn.operands(task.row).slabs(TILE_STEPS * task.column), warp);
  }
  turn.report(LOADS_ISSUED);
  const int end = ring_steps_end(args, task), steps = end - TILE_STEPS * int(args.first);
  EarlyUpdates<Product, HEIGHT> early(steps);
  // After this the last task's scratch is free, and resident operands are there as far as this column needs them.
  if (Variant::resident) fence_async_shared();
  if (diagonal || chained || hurried || early.takes_scratch() || (Variant::resident && task.row == task.column + 1))
    barrier_sync(TASK_STARTED, 32 * WORKERS);
  if constexpr (Variant::resident) cursor.start(shared.diagonal, task);
  early.sum(shared, cursor, diagonal, warp);

  // Scale it.
  turn.wait(turn.mailbox().briefed);
  each<HEIGHT>([&](int h) {
    const Real* row_scales = briefing.row_scales + TILE * h + 16 * warp;
    if (in_halves)
      strips[h].take_scales(row_scales);
    else
      strips[h].scale(fragments[h], row_scales, briefing.column_scales, resumed(args));
  });
  early.add_to(fragments[0]);
  if (Variant::shifted && diagonal) add_to_diagonal(fragments[0], turn, warp);
  if ((chained || hurried) && briefing.failed) fragments[0][0] = fragments[0][0] * Real(__uint_as_float(~0u));
  if (diagonal) prepare_diagonal(shared.diagonal, fragments[0], warp);
  stamp(turn, LOADED, warp == 0);

  // Subtract L[row][k] times L[column][k] transposed, for every other k left of the column.
  Product::subtract(fragments, cursor, steps - early.steps, diagonal, warp);
  if (Variant::resident && !diagonal && replaces_a_tile(task)) barrier_sync(TASK_STARTED, 32 * WORKERS);
  Accounts accounts;
  if (end > 0) accounts.omitted.resume(turn.omitted_of(warp));
  if (diagonal) accounts.omitted.start_from(briefing.diagonal, warp);
  if (diagonal && reads_express(args, task))
    subtract_by_express(fragments[0], accounts.omitted, turn.operands(task.row).slabs(end), shared.express.inbox, warp);
  stamp(turn, ACCUMULATED, warp == 0);

  // Factor what is left, or solve it against L[column][column].
  if (diagonal) {
    factor_diagonal<Numerics>(turn, shared.diagonal, fragments[0], strips[0], accounts, warp);
  } else if constexpr (Variant::fast) {
    if (hurried) hurry<Numerics>(turn, fragments[0], warp);
    solve_and_tally(turn, fragments, strips, accounts.tally, warp, cursor, hurried);
  } else if (chained) {
    solve_below<Numerics, STASHES>(
        turn, fragments[0], strips[0], accounts.omitted, warp,
        ExpressSteps(turn.operands(task.column).diagonal_step(0), shared.express.inbox, warp));
  } else {
    solve_below<Numerics, false>(turn, fragments[0], strips[0], accounts.omitted, warp, RingSteps{cursor});
  }
  accounts.tally.hand_in(turn, warp);
}

DEVICE void run_worker(Turn turn, u32 members, int warp) {
  RingCursor cursor{turn.shared.ring};
  for (; turn.receive(); turn.vacate()) {
    stamp(turn, WHERE, warp == 0);
    stamp(turn, STARTED, warp == 0);
    if (turn.task.abreast())
      work_abreast<Numerics, Product>(turn, cursor, warp);
    else if (turn.task.tall())
      work<TALLEST, Numerics>(turn, cursor, warp);
    else
      work<1, Numerics>(turn, cursor, warp);
    // The next tile's loads would queue ahead of the herald's fence, and hold up everyone who waits for this tile.
    if (!Variant::resident) turn.wait(turn.mailbox().published);
    stamp(turn, FINISHED, warp == WORKERS - 1);
  }
  if (WRITES_ZEROS_LATE) write_late_zeros(turn, members, warp);
}
""",
    "cholesky/zeros.cuh": r"""// The zeros above the diagonal. A task's herald writes those that mirror it, unless they are left for later: the first
// columns keep memory busy, and the last ones leave it and most blocks idle.

constexpr bool WRITES_ZEROS_LATE = Variant::express && !Variant::panels;

// So many LINES of a tile's mirror image, from line `from` on. Lines are what lies together in memory: rows, or
// columns. Of a diagonal tile, the mirror image is the fragments above the diagonal.
template <int LINES = TILE>
DEVICE void zero_mirror(const Turn& turn, int tile_row, int tile_column, int from = 0) {
  constexpr int WIDTH = Variant::aligned ? PIECE<Real> : 1;
  constexpr bool COLUMNS = Variant::writes_columns;
  const int n = turn.args.n, top = TILE * tile_column, left = TILE * tile_row;
  const int first_line = (COLUMNS ? left : top) + from, first_place = COLUMNS ? top : left;
  Real* to = turn.args.output + turn.offset<false>(first_line, 0);
#pragma unroll 4
  for (int line = first_line; line < first_line + LINES; ++line, to += n)
    each<TILE / 32 / WIDTH>([&](int k) {
      const int place = first_place + WIDTH * (32 * k + lane_index());
      const int row = COLUMNS ? place : line, column = COLUMNS ? line : place;
      const bool inside = column > (row | 15) && column < n;
      if constexpr (Variant::aligned)
        store_once_if(inside, to + place, Piece<Real>{});
      else
        store_if(inside, to + place, Real(0));
    });
}

DEVICE void write_own_zeros(const Turn& turn) {
  const Task& task = turn.task;
  if (!Variant::planes && resumed(turn.args) && !task.diagonal()) return;  // update.cu has written those
#pragma unroll 1
  for (int i = 0; i <= !task.single(); ++i) {
    const int row = task.row + i * Variant::tall, column = task.column + i * Variant::abreast;
    if (!WRITES_ZEROS_LATE || task.diagonal() || column >= int(turn.args.late)) zero_mirror(turn, row, column);
  }
}

// For the workers, once their block has found no task. Every block draws one such ticket, and the first few of those
// take the tiles in turn.
DEVICE void write_late_zeros(Turn turn, u32 members, int warp) {
  const Arguments& args = turn.args;
  Task& task = turn.task;
  u32 place = task.ticket - members * u32(SECOND ? args.second_tickets : args.tickets);
  if (place >= u32(args.writers)) return;
  // The redo writes a matrix's zeros for itself.
  if (Variant::fast && __any_sync(ALL_LANES, load_relaxed(&args.control->redo_count) == members)) return;
#pragma unroll 1
  for (u32 member = 0; member < members; ++member)
#pragma unroll 1
    for (int column = 0; column < int(args.late); ++column) {
      const u32 below = args.tiles() - 1 - column;
#pragma unroll 1
      for (; place < below; place += u32(args.writers)) {
        task.matrix = Variant::redo ? load_relaxed(args.redo_list + member) : member;
        zero_mirror<16>(turn, column + 1 + place, column, 16 * warp);
      }
      place -= below;
    }
}
""",
    "debug.cuh": r"""// Two switches that tests may set for any kernel: DELAYS and POLL_LIMIT. A third, MEETINGS, is in ptx/barriers.cuh.
#pragma once
#include "ptx/base.cuh"

#ifndef POLL_LIMIT
#define POLL_LIMIT (1 << 24)  // several seconds; an honest wait is under a millisecond
#endif

// Stands where warps hand something over. With DELAYS it holds them up now and then, so that races show.
DEVICE void dawdle() {
#ifdef DELAYS
  pause_at_random();
#endif
}
""",
    "flow/mailbox.cuh": r"""// How a task passes through a block. The loader posts it, the workers report each step that they finish, and the herald
// tells other blocks of those, so that no worker stands at a fence. Two mailboxes take turns, so the loader can run one
// task ahead.
#pragma once
#include "flow/roles.cuh"
#include "tile/fragment.cuh"

// The workers report each step by its number, and before those, that their loads are under way.
enum Report { LOADS_ISSUED = TILE_STEPS, REPORT_COUNT };

template <class Task, class Briefing>
struct Mailbox {
  Task task;
  PhaseBarrier posted, briefed;        // by the loader: first the task, then the briefing
  PhaseBarrier reports[REPORT_COUNT];  // by the workers, each for every task
  PhaseBarrier published;              // by the herald
  PhaseBarrier vacated;                // by every lane of the warps that receive tasks
  Briefing briefing;

  // Every warp of the block sets up a share, since one warp can only do so a barrier at a time. A barrier of the block
  // must follow.
  DEVICE void init(int warp, int receivers) {
    if (lane_index() != 0) return;
    if (warp < REPORT_COUNT) reports[warp].init(32 * WORKERS);
    if (warp == REPORT_COUNT) posted.init(1), briefed.init(32);
    if (warp == REPORT_COUNT + 1) published.init(1), vacated.init(32 * receivers);
  }

  DEVICE void retire() {
    posted.retire(), briefed.retire(), published.retire(), vacated.retire();
    for (PhaseBarrier& report : reports) report.retire();
  }
};

// A warp's view of its block's current task. A Task has `exists()`, which is false once the tickets have run out.
template <class Task, class Briefing>
struct Turns {
  using Box = Mailbox<Task, Briefing>;

  Box (&mailboxes)[2];
  u32 count = 0;
  Task task;

  DEVICE Box& mailbox() const { return mailboxes[count % 2]; }
  DEVICE Briefing& briefing() const { return mailbox().briefing; }
  DEVICE void wait(PhaseBarrier& barrier) const { barrier.wait(parity()); }

  // For the loader, before it draws a task. Nobody else is sure to wait for every report, yet a barrier's next phase
  // may begin only after some thread has seen the last one end. They all have by now.
  DEVICE void await_vacancy() const {
    if (count < 2) return;
    mailbox().vacated.wait(parity() ^ 1);
#pragma unroll 1
    for (int i = 0; i < REPORT_COUNT; ++i) mailbox().reports[i].wait(parity() ^ 1);
  }

  DEVICE void post() const {
    if (lane_index() == 0) mailbox().task = task;
    warp_arrive(mailbox().posted);
  }

  // For the others: whether there is another task.
  DEVICE bool receive() {
    wait(mailbox().posted);
    task = mailbox().task;
    return task.exists();
  }

  DEVICE void vacate() {
    mailbox().vacated.arrive();
    ++count;
  }

  // For a worker, of all that it has done so far.
  DEVICE void report(int step) const {
    __syncwarp();
    mailbox().reports[step].arrive_32_times_if(lane_index() == 0);
    dawdle();
  }

  // The same where other workers wait for it. Racecheck follows the order only if every lane arrives.
  DEVICE void report_by_lanes(int step) const {
    mailbox().reports[step].arrive();
    dawdle();
  }

  // Makes the reports in which a worker has no part. Each lane says whether that holds for the one of its number.
  DEVICE void report_ahead(bool skipped) const {
    mailbox().reports[min(lane_index(), REPORT_COUNT - 1)].arrive_32_times_if(skipped);
  }

  // For the whole herald warp: calls `announce(steps done)` as the workers report, and skips counts that are already
  // out of date.
  template <class Announce>
  DEVICE void relay_steps(Announce announce) const {
    for (int done = 0; done < TILE_STEPS;) {
      wait(mailbox().reports[done++]);
      while (done < TILE_STEPS && !__any_sync(ALL_LANES, !mailbox().reports[done].passed(parity()))) ++done;
      announce(done);
    }
  }

 private:
  DEVICE u32 parity() const { return count / 2 % 2; }
};
""",
    "flow/progress.cuh": r"""// How the blocks of a launch share their work: tickets, and counters of finished steps, all in control words.
//
// Tickets name tasks in dependency order, so the oldest unfinished task can always run, however few blocks are
// resident. A writer raises a counter with `raise_release`. The words are zero between calls: the last block to leave
// clears them.
#pragma once
#include "debug.cuh"
#include "ptx/copies.cuh"
#include "ptx/memory.cuh"
#include "warps.cuh"

// A whole warp draws one ticket.
template <class Word>
DEVICE u32 draw_ticket(Word* drawn, Word addend = 1) {
  u32 ticket = 0;
  if (lane_index() == 0) ticket = atomicAdd(drawn, addend);
  return __shfl_sync(ALL_LANES, ticket, 0);
}

// A warp's view of the counters that its task reads behind.
struct Watch {
  const u32* counter;
  u32 seen, own_seen;  // the least of all lanes' counters, and this lane's
  u32 patience = POLL_LIMIT;

  // Each lane may name its own. What the warp has `known` of them can save a poll.
  DEVICE void follow(const u32* own, u32 known = 0) { counter = own, seen = own_seen = known; }
  DEVICE u32 seen_by(int lane) const { return __shfl_sync(ALL_LANES, own_seen, lane); }

  // For what an earlier launch has written.
  DEVICE void follow_nothing() { seen = ~0u; }

  // Whether all counters reached `steps`; bulk copies may then read what they count. After one wait has run out, the
  // block never waits again.
  DEVICE bool await(u32 steps) {
    dawdle();
    if (__builtin_expect(seen >= steps, 1)) return true;
    u32 polls = 0;
#pragma unroll 1
    do seen = __reduce_min_sync(ALL_LANES, own_seen = load_acquire(counter));
    while (seen < steps && ++polls < patience);
    if (seen < steps) patience = 0;
    __syncwarp();
    fence_async_global();
    return seen >= steps;
  }
};

// One warp of each block calls this once the block has stopped using tickets and counters.
DEVICE bool is_last_to_leave(u32* departed) {
  __threadfence();
  if (draw_ticket(departed) + 1 < gridDim.x) return false;
  __threadfence();
  return true;
}
""",
    "flow/ring.cuh": r"""// The ring of shared-memory stages that a block's loader warp fills by bulk copies, and its workers empty.
#pragma once
#include "flow/progress.cuh"
#include "flow/roles.cuh"

// The lanes' loads and the next bulk copy go through different proxies, so without a fence between them the copy could
// overtake them. A worker's fence stalls its mma.sync, and the LOADER's holds up wgmma, so either may be the one.
template <class Contents, int COUNT, bool LOADER = false>
struct Ring {
  using Stage = Contents;
  static constexpr int LENGTH = COUNT;
  static constexpr bool LOADER_FENCES = LOADER;

  Stage stages[LENGTH];
  PhaseBarrier filled[LENGTH], emptied[LENGTH];

  // Every warp of the block sets up a share. A proxy fence and a barrier of the block must follow.
  DEVICE void init(int warp) {
    static_assert(LENGTH <= WORKERS + HELPERS);
    if (lane_index() == 0 && warp < LENGTH) filled[warp].init(1), emptied[warp].init(32 * WORKERS);
  }

  DEVICE void retire() {
    each<LENGTH>([&](int i) { filled[i].retire(), emptied[i].retire(); });
  }
};

// A stage of a ring of LENGTH, and the parity of the laps so far. A lone warp is slow to divide, so this counts both.
template <int LENGTH>
struct RingPlace {
  u32 index = 0, lap = 0;

  DEVICE void next() {
    const bool wraps = index == LENGTH - 1;
    index = wraps ? 0 : index + 1, lap ^= wraps;
  }

  DEVICE void skip(u32 stages) { index += stages, lap ^= index / LENGTH % 2, index %= LENGTH; }

  // The index so many stages back, at most LENGTH.
  DEVICE u32 before(u32 stages) const { return min(index - stages, index - stages + LENGTH); }
};

// A warp's place in the ring. Every warp that uses the ring counts stages for itself.
template <class Ring>
struct Cursor {
  using Stage = typename Ring::Stage;

  Ring& ring;
  RingPlace<Ring::LENGTH> place = {};

  // For the loader. Fills a stage for every DEPTH steps up to `end`, once `watch` has seen them, by `copy(first step,
  // stage, barrier)`, which returns its bytes. If a wait runs out the stage is filled with NaN, so that the result
  // shows the failure.
  template <u32 DEPTH = 1, class Copy>
  DEVICE void fill(Watch& watch, u32 step, u32 end, Copy copy) {
#pragma unroll 1
    while (step < end) {
      if (__builtin_expect(!watch.await(step + DEPTH), 0)) {
        spoil(), place.next(), step += DEPTH;
        continue;
      }
      // This loop must outrun the tensor cores, so it does nothing else.
      const u32 last = min(end, watch.seen) - DEPTH;
#pragma unroll 1
      do {
        PhaseBarrier& filled = ring.filled[place.index];
        ring.emptied[place.index].wait(place.lap ^ 1);
        if (Ring::LOADER_FENCES) fence_async_shared();
        if (issues_copies()) bulk_commit(copy(step, ring.stages[place.index], filled), filled);
        place.next();
      } while ((step += DEPTH) <= last);
    }
  }

  // The same for a product's slabs, which product/tensor_memory.cuh keeps in a ring apart.
  template <u32 DEPTH, class Copy>
  DEVICE void fill_slabs(Watch& watch, u32 step, u32 end, Copy copy) {
    fill<DEPTH>(watch, step, end, copy);
  }

  // For the workers.
  DEVICE const Stage& take() {
    ring.filled[place.index].wait(place.lap);
    const Stage& stage = ring.stages[place.index];
    place.next();
    return stage;
  }

  // Hands back a stage, `older` before the one taken last. Every lane arrives, which is the order that racecheck can
  // follow.
  DEVICE void release(int older = 0) {
    if (!Ring::LOADER_FENCES) fence_async_shared();
    ring.emptied[place.before(1 + older)].arrive();
    dawdle();
  }

  // The same for a stage that only wgmma read, `older` stages before the last. It shares the copy's proxy.
  DEVICE void release_after_wgmma(int older = 0) const { release_after_wgmma(ring.emptied[place.before(1 + older)]); }

  // Or by its barrier, which a caller may note before it takes the stage.
  DEVICE PhaseBarrier& next_emptied() const { return ring.emptied[place.index]; }
  static DEVICE void release_after_wgmma(PhaseBarrier& emptied) {
    emptied.arrive_32_times_if(lane_index() == 0);
    dawdle();
  }

 private:
  DEVICE void spoil() const {
    ring.emptied[place.index].wait(place.lap ^ 1);
    u32* words = reinterpret_cast<u32*>(ring.stages + place.index);
#pragma unroll 1
    for (u32 i = lane_index(); i < sizeof(Stage) / 4; i += 32) words[i] = ~0u;
    fence_async_shared();
    warp_arrive(ring.filled[place.index]);
  }
};
""",
    "flow/roles.cuh": r"""// A persistent block has twelve warps: eight workers, which hold a strip of a tile each, and four helpers.
#pragma once
#include "debug.cuh"
#include "ptx/barriers.cuh"
#include "warps.cuh"

constexpr int WORKERS = 8, HELPERS = 4;
constexpr int BLOCK_THREADS = 32 * (WORKERS + HELPERS);

// Runs `worker(its number)` or `helper(its number)`. Every thread starts with 168 registers, and the helpers give GIFT
// of them to each worker's thread.
template <int GIFT, class Worker, class Helper>
DEVICE void take_role(int warp, Worker worker, Helper helper) {
  if (warp < WORKERS) {
    set_registers<168 + GIFT, true>();
    worker(warp);
  } else {
    set_registers<168 - GIFT * WORKERS / HELPERS, false>();
    helper(warp - WORKERS);
  }
}

// One arrival for all that the warp has done so far.
DEVICE void warp_arrive(PhaseBarrier& barrier) {
  __syncwarp();
  if (lane_index() == 0) barrier.arrive();
  dawdle();
}
""",
    "numerics/doubles.cuh": r"""// The numerics of float64, on its own tensor cores. They round as FMA does, so nothing is split or left out: an operand
// is the bits of its fragment, a piece to each part, whether it stands left or right.
#pragma once
#include "numerics/policy.cuh"
#include "ptx/mma_float64.cuh"

struct DoubleNumerics {
  using Real = double;
  using Doubles = Fragment<double>;
  using Rounded = Operand<4>;
  using Precise = Rounded;
  using Omitted = NothingOmitted;

  static constexpr bool NEEDS_GUARD = false, IN_LAPS = false;
  static constexpr double INVERSE_SCALE = 1, DOUBTFUL_PIVOT = 0x1p-45;

  // Brings the diagonal entry into [1, 4), so that one threshold can judge any pivot or inverse.
  static DEVICE double scale_for(double diagonal) {
    const int exponent = __double2hiint(diagonal) >> 20 & 0x7ff;
    return __hiloint2double((1535 - (exponent + 1) / 2) << 20, 0);
  }

  static DEVICE Rounded rounded(const Doubles& x) {
    Rounded operand;
    each<4>([&](int i) {
      const double2 two = x.piece(i);
      operand.parts[i] =
          make_uint4(__double2loint(two.x), __double2hiint(two.x), __double2loint(two.y), __double2hiint(two.y));
    });
    return operand;
  }

  static DEVICE Doubles value(const Rounded& operand) {
    Doubles x;
    each<4>([&](int i) {
      const uint4& part = operand.parts[i];
      x.set_piece(i, {__hiloint2double(part.y, part.x), __hiloint2double(part.w, part.z)});
    });
    return x;
  }

  static DEVICE Rounded flipped(const Rounded& operand) { return operand; }

  static DEVICE Rounded negated(Rounded operand) {
    each<4>([&](int i) { operand.parts[i].y ^= 1u << 31, operand.parts[i].w ^= 1u << 31; });
    return operand;
  }

  static DEVICE Doubles updated(Doubles sum, const Rounded& left, const Rounded& right) {
    const Doubles a = value(left), b = value(right);
    each<4>([&](int i) {
      const int c = i / 2 * 2, half = i % 2;
      mma_float64(sum.v + 4 * half, {a.at(0, c), a.at(1, c), a.at(0, c + 1), a.at(1, c + 1)}, b.at(half, c),
                  b.at(half, c + 1));
    });
    return sum;
  }

  static DEVICE Doubles updated_promptly(const Doubles& sum, const Rounded& left, const Rounded& right) {
    return updated(sum, left, right);
  }

  static DEVICE Precise precise(const Doubles& fragment) { return rounded(fragment); }
  static DEVICE Precise right_hand_side(const Doubles& b) { return rounded(b); }
  static DEVICE bool repeats_errors(const Precise&) { return false; }

  // Where the columns of L are strongly coupled, its inverse amplifies rounding errors, so the residual is solved once
  // more.
  template <class Lower>
  static DEVICE Doubles solve(const Doubles& b, const Precise& right_hand_side, const Precise& inverse, Lower lower) {
    const Doubles x = updated({}, right_hand_side, inverse);
    if (__builtin_expect(!is_coupled(inverse), 1)) return x;
    return updated(x, rounded(updated(b, rounded(x), lower())), inverse);
  }

 private:
  // Whether any entry off the diagonal reaches 2, which sets the top bit of its exponent.
  static DEVICE bool is_coupled(const Precise& inverse) {
    const Doubles entries = value(inverse);
    u32 high_words = 0;
    each<8>([&](int i) {
      if (Doubles::row(i / 4) != Doubles::column(i % 4)) high_words |= __double2hiint(entries.at(i / 4, i % 4));
    });
    return __any_sync(ALL_LANES, high_words & 1u << 30);
  }
};
""",
    "numerics/halves.cuh": r"""// The two precisions for float32, both on fp16 tensor cores.
#pragma once
#include "numerics/policy.cuh"
#include "numerics/split.cuh"

struct HalfNumerics {
  using Real = float;
  using Precise = Split;

  static constexpr float INVERSE_SCALE =
      0x1p15f;  // puts the inverse of a perfectly conditioned pivot fragment in (1, 2]

  // Brings the diagonal entry into [2^28, 2^30). The factor's entries, and the matrix's over INVERSE_SCALE, then fit
  // fp16, and lie as far above its smallest numbers as they can.
  static DEVICE float scale_for(float diagonal) {
    const u32 exponent = __float_as_uint(diagonal) >> 23 & 0xff;
    return __uint_as_float((205 - (exponent + 1) / 2) << 23);
  }

  template <int PARTS>
  static DEVICE Operand<PARTS> flipped(Operand<PARTS> operand, u32 signs = 0) {
    each<PARTS>([&](int i) {
      uint4& part = operand.parts[i];
      part = {part.x ^ signs, part.z ^ signs, part.y ^ signs, part.w ^ signs};
    });
    return operand;
  }

  template <int PARTS>
  static DEVICE Operand<PARTS> negated(const Operand<PARTS>& operand) {
    return flipped(operand, 0x80008000);
  }

  static DEVICE Split precise(const Floats& fragment) { return split(fragment); }
};

// Updates are single products of 11 bits, summed inside the tensor cores. A guard must check the result.
struct FastNumerics : HalfNumerics {
  using Rounded = Operand<1>;
  using Omitted = NothingOmitted;
  static constexpr bool NEEDS_GUARD = true, IN_LAPS = false;
  static constexpr float DOUBTFUL_PIVOT = 0;  // the guard refuses far larger ones

  static DEVICE Rounded rounded(const Floats& x) { return {halves_of(x)}; }
  static DEVICE Floats value(const Rounded& left) { return widened(left.parts[HIGH]); }

  static DEVICE Floats updated(Floats sum, const Rounded& left, const Rounded& right) {
    multiply_add(sum, left.parts[HIGH], right.parts[HIGH]);
    return sum;
  }

  // The inverse of a pivot fragment has two forms, which the last bit of each lane's fifth word tells apart.
  //
  // With weakly coupled columns it is (I + Y) D, for a diagonal D that leaves Y small. Its parts are then Y in fp16 and
  // the floats of D in this lane's columns, and only the term with Y is rounded.
  static DEVICE Precise near_diagonal(const uint4& y, const float4& d) {
    const uint4 bits = {__float_as_uint(d.x) & ~1, __float_as_uint(d.y), __float_as_uint(d.z), __float_as_uint(d.w)};
    return {flipped(Rounded{y}).parts[HIGH], bits};
  }

  // Any other is split, after scaling by INVERSE_SCALE.
  static DEVICE Precise coupled(Split inverse) { return inverse.parts[LOW].x |= 1, inverse; }

  static DEVICE Floats solve_near_diagonal(Floats b, const Precise& inverse) {
    const uint4& bits = inverse.parts[LOW];
    const u32 d[4] = {bits.x, bits.y, bits.z, bits.w};
    each<8>([&](int i) { b.at(i / 4, i % 4) *= __uint_as_float(d[i % 4]); });
    multiply_add(b, halves_of(b), inverse.parts[HIGH]);
    return b;
  }

  // Reads an inverse as if it were near a diagonal. Lanes of equal columns share their read of D, which saves
  // bandwidth.
  static DEVICE Precise load_near_diagonal(const StoredOperand<2>& inverse) {
    return {load_shared(inverse.parts[HIGH] + lane_index()), load_shared(inverse.parts[LOW] + lane_index() % 4)};
  }

  // One fragment from each of HEIGHT strips. `loaded` is what `load_near_diagonal` has read of the inverse.
  template <int HEIGHT>
  static DEVICE void solve(const Floats (&b)[HEIGHT], const Precise& loaded, const StoredOperand<2>& inverse,
                           Rounded (&x)[HEIGHT]) {
    const bool is_coupled = __any_sync(ALL_LANES, loaded.parts[LOW].x & 1);
    each<HEIGHT>([&](int h) { x[h] = rounded(solve_near_diagonal(b[h], loaded)); });
    if (__builtin_expect(!is_coupled, 1)) return;
    each<HEIGHT>([&](int h) { x[h] = solve_coupled(b[h], inverse); });
  }

  // Out of line, since a jump over it would miss the instruction cache in every step.
  static RARELY_CALLED Rounded solve_coupled(Floats b, const StoredOperand<2>& inverse) {
    return rounded(product<false>(split(b * (1 / INVERSE_SCALE)), load<Split>(inverse)));
  }

  // B - X L', for the X that is kept.
  static DEVICE Floats residual(Floats b, const Rounded& x, const Split& negated_lower) {
    multiply_add(b, x.parts[HIGH], negated_lower.parts[HIGH]);
    multiply_add(b, x.parts[HIGH], negated_lower.parts[LOW]);
    return b;
  }
};

// Updates are three or four products of 22 bits together, summed in float32 after every step.
//
// Tensor cores truncate each sum towards zero, by half an ulp on average. Every solved entry and every update would
// come out that much too small, and so every pivot too large. The operands are made larger by the same share, which
// turns the truncation into rounding, and leaves exact results exact.
template <bool FOUR>
struct FullNumerics : HalfNumerics {
  using Rounded = Split;
  using Omitted = Either<FOUR, NothingOmitted, LowSquares>;
  static constexpr bool NEEDS_GUARD = false, FOURTH = FOUR;
  static constexpr bool IN_LAPS = !FOUR;  // a matrix small enough for four products has few steps
  static constexpr float DOUBTFUL_PIVOT = 0x1p12f;
  static constexpr float SOLVE_EXCESS = 0.40f * 0x1p-23f;
  static constexpr float UPDATE_EXCESS = 0.15f * 0x1p-23f;  // both operands of an update have it
  static constexpr float SPARSE_EXCESS = 0.12f * 0x1p-23f;  // beside one large term, the small ones are cut short too

  static DEVICE Split rounded(const Floats& x) { return split(x, UPDATE_EXCESS); }
  static DEVICE Floats value(const Split& left) { return widened(left.parts[HIGH]) + widened(left.parts[LOW]); }

  static DEVICE Floats updated(const Floats& sum, const Split& left, const Split& right) {
    return sum + product<FOURTH>(left, right);
  }

  static DEVICE Floats updated_promptly(const Floats& sum, const Split& left, const Split& right) {
    return sum + prompt_product<FOURTH>(left, right);
  }

  static DEVICE Split right_hand_side(const Floats& b) { return split(b * (1 / INVERSE_SCALE), SOLVE_EXCESS); }

  static DEVICE bool repeats_errors(const Split& b) { return __any_sync(ALL_LANES, is_sparse(b.parts[HIGH])); }

  // The residual is solved once more in two cases, where errors would add up. If the columns of L are strongly coupled,
  // its inverse amplifies them. And a sparse B has entries that no update has touched: a stencil repeats those all
  // along the matrix, and with them the error of their split. Large matrices form the residual exactly.
  template <class Lower>
  static DEVICE Floats solve(const Floats& b, const Split& right_hand_side, const Split& inverse, Lower lower) {
    const Floats x = prompt_product<FOURTH>(right_hand_side, inverse);
    const bool sparse = is_sparse(right_hand_side.parts[HIGH]);
    if (__builtin_expect(!__any_sync(ALL_LANES, sparse | is_coupled(inverse.parts[HIGH])), 1)) return x;
    const Split left = FOUR ? split(x) : split_on_grid(x);
    const Split factor = FOUR ? lower() : flipped(split_on_grid(value(flipped(lower()))));
    Floats residual = b;  // the large terms cancel first, so that little is left to truncate
    multiply_add(residual, left.parts[HIGH], factor.parts[HIGH]);
    multiply_add(residual, left.parts[HIGH], factor.parts[LOW]);
    multiply_add(residual, left.parts[LOW], factor.parts[HIGH]);
    multiply_add(residual, left.parts[LOW], factor.parts[LOW]);
    const Floats correction = product<FOURTH>(split(residual * (1 / INVERSE_SCALE)), inverse), rough = value(left);
    return rough + (correction + rough * (__any_sync(ALL_LANES, sparse) ? SPARSE_EXCESS : 0));
  }

 private:
  static constexpr u32 BOTH = 0x7fff7fff;  // the magnitudes of a pair

  // Whether either of this lane's rows has a pair of zeros beside a pair that is not. Rows past the end have none.
  static DEVICE bool is_sparse(const uint4& left) {
    const auto differ = [](u32 pair, u32 next) { return !(pair & BOTH) != !(next & BOTH); };
    return differ(left.x, left.z) | differ(left.y, left.w);
  }

  // Whether this lane has an entry off the diagonal of a scaled inverse that reaches 1, which is about the least on it.
  // Small matrices, with their fourth product and fewer terms, can bear 4. The addition carries such an fp16 magnitude
  // into the sign bit.
  static DEVICE bool is_coupled(const uint4& inverse) {
    constexpr u32 TO_SIGN = FOUR ? 0x3c003c00 : 0x44004400;
    const u32 off_diagonal = Floats::row(0) == Floats::column(0)   ? 0x7fff0000
                             : Floats::row(0) == Floats::column(1) ? 0x7fff
                                                                   : BOTH;
    const auto carry = [](u32 magnitudes) { return magnitudes + TO_SIGN; };
    const u32 carries = carry(inverse.x & off_diagonal) | carry(inverse.y & BOTH) | carry(inverse.z & BOTH) |
                        carry(inverse.w & off_diagonal);
    return carries & 0x80008000;
  }
};
""",
    "numerics/policy.cuh": r"""// A `Numerics` is the policy that tells the library how fragments are scaled, rounded, multiplied and solved. It has:
//
//   Real, Rounded, Precise   the entries; an operand of the updates; an operand of the solves
//   scale_for(A[i][i])       the power of two for row and column i
//   rounded(x), value(left)  from a solved fragment to a left operand, and back
//   flipped, negated         from a left operand to a right one or back, the second with its sign changed
//   updated(sum, l, r)       sum + l times r transposed; `updated_promptly` is the same for the pivot chain
//   Omitted                  collects what the updates leave out of the diagonal, and mends each pivot by it
//   precise(x)               a pivot fragment, or its inverse times INVERSE_SCALE, as a left operand
//   right_hand_side(B)       what `solve` needs of B, which can be made before the inverse is known
//   repeats_errors(B)        whether that looks like a stencil's, so that the next pivots need exact roots
//   solve(B, ...)            the X with X L' = B, from the inverse of L as a right operand and `lower()`, which is -L
//   DOUBTFUL_PIVOT           a scaled pivot under this may be all rounding error (see pivots.cuh); zero to never ask
//   IN_LAPS                  whether long runs of updates are summed as in product/laps.cuh
//   NEEDS_GUARD              whether the result must be checked, by `residual`
//
// Fast precision has a `solve` of its own, and neither `updated_promptly` nor anything about right-hand sides.
#pragma once
#include "tile/operand.cuh"

struct NothingOmitted {
  template <class Rounded>
  DEVICE void add(const Rounded&) {}
  template <class Entries>
  DEVICE void subtract_from(Entries&) const {}
  DEVICE void resume(const float*) {}
  DEVICE void save(float*) const {}
  DEVICE void start_from(const float*, int) {}
};
""",
    "numerics/row_squares.cuh": r"""// The numerics of float64 for long rows. Tensor cores add each square straight to its diagonal entry, which loses all
// that are under half its ulp. So the pivots are made from sums that are kept apart.
#pragma once
#include "numerics/doubles.cuh"
#include "product/laps.cuh"

// The sum of the squares in each of a strip's rows, as a coarse part that is exact and a fine one for what that rounds
// off. Four lanes share two rows, and each of them holds one of those four numbers from earlier tasks.
class RowSquares {
  static constexpr double GRID = 8;  // above any scaled diagonal entry, so that a coarse part keeps one exponent
  double coarse[2] = {GRID, GRID}, fine[2] = {}, earlier = 0;

  // Part 0 is the coarse one.
  DEVICE double total(int half, int part) const {
    double sum = (part ? fine[half] : coarse[half] - GRID) + (lane_index() % 4 == 2 * half + part ? earlier : 0);
    each<2>([&](int i) { sum += __shfl_xor_sync(ALL_LANES, sum, 1 + i); });
    return sum;
  }

 public:
  using Doubles = Fragment<double>;

  DEVICE void add(const Operand<4>& left) {
    const Doubles x = DoubleNumerics::value(left);
    each<2>([&](int half) {
      double sum = x.at(half, 0) * x.at(half, 0);
      each<3>([&](int c) { sum = fma(x.at(half, c + 1), x.at(half, c + 1), sum); });
      coarse[half] = carried(coarse[half], sum), fine[half] += sum;
    });
  }

  // From one task of a row of tiles to the next, through 32 doubles of global memory.
  DEVICE void resume(const double* notes) {
    earlier = __longlong_as_double(load_relaxed(reinterpret_cast<const u64*>(notes) + lane_index()));
  }

  DEVICE void save(double* notes) const {
    each<4>([&](int i) { store_if(lane_index() % 4 == i, notes + lane_index(), total(i / 2, i % 2)); });
  }

  // In a diagonal tile, after `resume`: its scaled diagonal entries, as they were before any update.
  DEVICE void start_from(const double* diagonal, int strip) {
    if (lane_index() % 2 == 0) earlier -= diagonal[16 * strip + Doubles::row(lane_index() / 2 % 2)];
  }

  // Replaces the diagonal.
  DEVICE void subtract_from(Doubles& pivots) const {
    each<2>([&](int half) {
      const double pivot = 0 - total(half, 0) - total(half, 1);
      each<2>([&](int i) {
        if (Doubles::row(half) == Doubles::column(2 * half + i)) pivots.at(half, 2 * half + i) = pivot;
      });
    });
  }
};

struct LongRowNumerics : DoubleNumerics {
  using Omitted = RowSquares;
};
""",
    "numerics/split.cuh": r"""// A fragment of floats as the sum of two fp16 parts, 22 bits in all, and the products of such parts.
//
// A product is left times right transposed. The two operands differ only in the order of their registers.
#pragma once
#include "ptx/arithmetic.cuh"
#include "tile/operand.cuh"

using Floats = Fragment<float>;
using Split = Operand<2>;
enum Part { HIGH, LOW };

// `pin` for every entry of a fragment, or of an array of them.
DEVICE void pin_all(Floats& fragment) {
  each<8>([&](int i) { pin(fragment.v[i]); });
}
template <class Element, int COUNT>
DEVICE void pin_all(Element (&array)[COUNT]) {
  each<COUNT>([&](int i) { pin_all(array[i]); });
}

// The nearest fp16 numbers, as one part of a left operand.
DEVICE uint4 halves_of(const Floats& fragment) {
  const float* v = fragment.v;
  return {pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]), pack_halves(v[6], v[7])};
}

// What one part of a left operand stands for.
DEVICE Floats widened(const uint4& part) {
  const float2 x = unpack_halves(part.x), y = unpack_halves(part.y), z = unpack_halves(part.z),
               w = unpack_halves(part.w);
  return {x.x, x.y, y.x, y.y, z.x, z.y, w.x, w.y};
}

// As a left operand, of the fragment times 1 + `excess`. Float32 could not hold so small a change, but the low part
// can.
DEVICE Split split(const Floats& fragment, float excess = 0) {
  const uint4 high = halves_of(fragment);
  Floats rest = widened(high);
  each<8>([&](int i) {
    const float whole = fragment.v[i], left = whole - rest.v[i];
    rest.v[i] = excess ? fma(whole, excess, left) : left;
  });
  return {high, halves_of(rest)};
}

// A split whose high parts, in each row, are multiples of 2^-12 times its largest entry's power of two. The tensor
// cores add up products of such parts without cutting any off.
DEVICE Split split_on_grid(const Floats& fragment) {
  Floats coarse;
  each<2>([&](int half) {
    float largest = 0;
    each<4>([&](int c) { largest = fmaxf(largest, fabs(fragment.at(half, c))); });
    each<2>([&](int i) { largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1 + i)); });
    const float rounder = __uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1.8p11f;
    each<4>([&](int c) { coarse.at(half, c) = fragment.at(half, c) + rounder - rounder; });
  });
  const uint4 high = halves_of(coarse);
  return {high, halves_of(fragment + widened(high) * -1.0f)};
}

// sum += left times right transposed.
DEVICE void multiply_add(Floats& sum, const uint4& left, const uint4& right) {
  mma(sum.v, left, right.x, right.y);
  mma(sum.v + 4, left, right.z, right.w);
}

// Tensor cores truncate as they add. Small terms first and a fresh sum leave one truncation that matters. The FOURTH
// product, of the two low parts, is worth an ulp or two, which shows only beside the small residuals of small matrices.
template <bool FOURTH>
DEVICE Floats product(const Split& left, const Split& right) {
  Floats sum = {};
  if (FOURTH) multiply_add(sum, left.parts[LOW], right.parts[LOW]);
  multiply_add(sum, left.parts[LOW], right.parts[HIGH]);
  multiply_add(sum, left.parts[HIGH], right.parts[LOW]);
  multiply_add(sum, left.parts[HIGH], right.parts[HIGH]);
  return sum;
}

// The same for the pivot chain: two sums side by side, so that fewer products wait for each other.
template <bool FOURTH>
DEVICE Floats prompt_product(const Split& left, const Split& right) {
  Floats large = {}, small = {};
  multiply_add(large, left.parts[LOW], right.parts[HIGH]);
  if (FOURTH) multiply_add(small, left.parts[LOW], right.parts[LOW]);
  multiply_add(large, left.parts[HIGH], right.parts[HIGH]);
  multiply_add(small, left.parts[HIGH], right.parts[LOW]);
  return large + small;
}

// For each of a strip's rows, the sum of the squares of its low parts. Without the fourth product these are missing
// from the updates, and unlike its other terms they never cancel: every pivot would come out too large.
struct LowSquares {
  Floats sums = {};  // only the diagonal counts, and eight lanes have two entries of it each
  float earlier[2] = {};

  DEVICE void add(const Split& left) {
    const uint4& low = left.parts[LOW];
    multiply_add(sums, low, uint4{low.x, low.z, low.y, low.w});
  }

  // From one task of a row of tiles to the next, through 16 floats of global memory.
  DEVICE void resume(const float* rows) {
    each<2>([&](int half) { earlier[half] = __uint_as_float(load_relaxed(words(rows) + Floats::row(half))); });
  }

  DEVICE void save(float* rows) const {
    each<2>([&](int half) {
      const float sum = on_diagonal(half, 2 * half) ? sums.at(half, 2 * half) : sums.at(half, 2 * half + 1);
      store_if(lane_index() % 4 == lane_index() / 8, rows + Floats::row(half), earlier[half] + sum);
    });
  }

  DEVICE void start_from(const float*, int) {}

  DEVICE void subtract_from(Floats& pivots) const {
    each<4>([&](int c) {
      if (on_diagonal(c / 2, c)) pivots.at(c / 2, c) -= earlier[c / 2] + sums.at(c / 2, c);
    });
  }

 private:
  static DEVICE bool on_diagonal(int half, int c) { return Floats::row(half) == Floats::column(c); }
  static DEVICE const u32* words(const float* floats) { return reinterpret_cast<const u32*>(floats); }
};
""",
    "product/laps.cuh": r"""// Long runs of additions. An entry far larger than its updates would round every one of them, and where they are alike,
// always the same way. So they are summed apart from it.
#pragma once
#include "tile/fragment.cuh"

// The sum of the two. What that rounds off is left in `rest`.
template <class Real>
DEVICE Real carried(Real sum, Real& rest) {
  const Real whole = sum + rest;
  rest += sum - whole;
  return whole;
}

// Calls `add()` so many times, which adds to the strip. Its sums are carried aside at the start if APART, and
// otherwise after the first call, which tends to cancel the most; then after every LAP more. An `Aside` that is
// volatile stays in local memory, and takes no registers.
template <int LAP, bool APART = false, class Aside = float, class Add>
DEVICE void in_laps(Fragment<float> (&strip)[TILE_STEPS], int count, Add add) {
  constexpr int ENTRIES = 8 * TILE_STEPS;
  if (count == 0) return;
  if (!APART) add(), --count;
  const auto entry = [&](int i) -> float& { return strip[i / 8].v[i % 8]; };
  Aside aside[ENTRIES];
  each<ENTRIES>([&](int i) { aside[i] = entry(i), entry(i) = 0; });
#pragma unroll 1
  for (;; count -= LAP) {
#pragma unroll 1
    for (int left = min(count, LAP); left > 0; --left) add();
    if (count <= LAP) break;
    each<ENTRIES>([&](int i) { aside[i] = carried(aside[i], entry(i)); });
  }
  each<ENTRIES>([&](int i) { entry(i) += aside[i]; });
}
""",
    "product/pairs.cuh": r"""// A long product of one tile by mma.sync, in fast precision. A worker that multiplies its own strip loads nine operands
// a step, and shared memory sets the pace. Here workers w and w + 4 take half of both their strips each, which needs
// six, and trade sums at the end.
#pragma once
#include "numerics/halves.cuh"
#include "product/slabs.cuh"

class PairedSums {
  static constexpr int HALF = TILE_STEPS / 2;
  float4 traded[WORKERS][HALF][Floats::PIECES][32];

 public:
  // Sets `sums` to what `subtract` would add to the worker's strip. Barriers of the workers must part this from any
  // other use of its memory.
  template <class Cursor>
  DEVICE void make(Floats (&sums)[TILE_STEPS], Cursor& cursor, int steps, bool symmetric, int warp) {
    using Numerics = FastNumerics;
    constexpr int DEPTH = Slabs<Numerics, 1>::DEPTH;
    const int partner = warp ^ HALF;
    Floats own[HALF] = {}, other[HALF] = {};
#pragma unroll 1
    for (int step = 0; step < steps; step += DEPTH) {
      const auto& slabs = cursor.take().slabs;
      each<DEPTH>([&](int k) {
        const Slab<1>& rows = (symmetric ? slabs.right : slabs.left[0])[k];
        const Operand<1> mine = rows.load<true>(warp), theirs = rows.load<true>(partner);
        each<HALF>([&](int q) {
          const Operand<1> right = slabs.right[k].load((warp & HALF) + q);
          own[q] = Numerics::updated(own[q], mine, right), other[q] = Numerics::updated(other[q], theirs, right);
        });
      });
      cursor.release();
    }
    each<2 * HALF>([&](int i) { traded[partner][i / 2][i % 2][lane_index()] = other[i / 2].piece(i % 2); });
    barrier_sync(SUMS_TRADED, 32 * WORKERS);
    each<2 * HALF>([&](int i) { other[i / 2].set_piece(i % 2, traded[warp][i / 2][i % 2][lane_index()]); });
    const bool owns_left = warp < HALF;
    each<HALF>([&](int q) {
      sums[q] = (owns_left ? own[q] : other[q]) * -1.f, sums[HALF + q] = (owns_left ? other[q] : own[q]) * -1.f;
    });
  }
};
""",
    "product/slabs.cuh": r"""// What a stage of the ring holds for a tile product.
//
// A `Product` is a policy with one function, which all eight workers call:
//
//   subtract(strips, cursor, steps, symmetric, warp)
//
// It takes `steps` steps from the ring, where a stage has them as `slabs`, and subtracts left times right transposed
// from the workers' strips of one or two tiles. If `symmetric`, left is right, and only the lower triangle counts.
#pragma once
#include "flow/ring.cuh"
#include "product/laps.cuh"
#include "tile/operand.cuh"

template <class Numerics, int TALLEST>
struct Slabs {
  static constexpr int PARTS = Numerics::Rounded::PARTS;
  static constexpr int DEPTH = PARTS == 1 ? 2 : 1;  // steps

  Slab<PARTS> right[DEPTH], left[TALLEST][DEPTH];
};

// For two tiles side by side in fast precision. Their right operands of a step lie together, as one of 256 rows.
struct SlabsAbreast {
  static constexpr int DEPTH = 2;

  Slab<1> left[DEPTH], right[DEPTH][2];
};

// Calls `subtract()` for all the steps, `at_once` of them each time. In laps, that is one.
template <class Numerics, class Strip, class Subtract>
DEVICE void for_steps(Strip& strip, int steps, int at_once, Subtract subtract) {
  if constexpr (Numerics::IN_LAPS) {
    in_laps<64>(strip, steps, subtract);
  } else {
#pragma unroll 1
    for (int step = 0; step < steps; step += at_once) subtract();
  }
}
""",
    "product/sums.cuh": r"""// Sums in Blackwell's tensor memory. One helper warp, the issuer, starts every product of its block, and the tensor
// cores add them up in a buffer there. The workers drain one buffer into registers while the next ones fill.
#pragma once
#include "flow/roles.cuh"
#include "ptx/copies.cuh"
#include "ptx/tensor_memory.cuh"
#include "tile/fragment.cuh"

constexpr int ISSUER = HELPERS - 1;  // among the helpers
constexpr int TENSOR_MEMORY_COLUMNS = 512;

// Row i of a tile is summed in lane i, and a warp reaches only two strips' lanes. This is the strip that it must hold.
DEVICE int reachable_strip(int warp) { return warp % 4 * 2 + warp / 4; }

enum OperandType { FP16, BFLOAT16 };

// A product of 128x16 by 128x16 transposed, summed in float32.
DEVICE constexpr u32 instruction_descriptor(OperandType type) {
  return 1 << 4 | type << 7 | type << 10 | TILE / 8 << 17 | TILE / 16 << 24;
}

// The operand at a place in shared memory, counted in 16 bytes: unswizzled 8x8 core matrices, 128 bytes apart along the
// depth and `pitch` bytes along the rows. Bit 46 is the version of the format.
DEVICE constexpr u64 shared_descriptor(u32 place, u32 pitch) {
  return u64(place + (128 / 16 << 16)) | u64(pitch / 16) << 32 | 1ull << 46;
}

DEVICE u32 place_of(const void* operand) { return (shared_address(operand) & 0x3ffff) / 16; }

// COUNT buffers of WIDTH columns each, from the first column on.
template <int COUNT, int COLUMNS>
struct SumBuffers {
  static constexpr int LENGTH = COUNT, WIDTH = COLUMNS;
  static_assert(LENGTH * WIDTH <= TENSOR_MEMORY_COLUMNS);

  PhaseBarrier summed[LENGTH], drained[LENGTH];
  u32 address;

  // Every warp of the block sets up a share. A barrier of the block must follow.
  DEVICE void init(int warp) {
    if (lane_index() == 0 && warp < LENGTH) summed[warp].init(1), drained[warp].init(WORKERS);
    __syncwarp();
    if (warp == WORKERS + ISSUER) allocate_tensor_memory(&address, TENSOR_MEMORY_COLUMNS);
    fence_tensor_memory_before_barrier();
  }
};

// A warp's place among the buffers. Every warp that uses them counts for itself.
template <class Buffers>
struct SumCursor {
  Buffers& buffers;
  u32 count = 0;

  // Of the next buffer, or of one so many further on.
  DEVICE u32 address(u32 ahead = 0) const {
    return buffers.address + (count + ahead) % Buffers::LENGTH * Buffers::WIDTH;
  }

  // For the issuer: the address of the next buffer, once the workers have drained it.
  DEVICE u32 claim() {
    buffers.drained[index()].wait(lap() ^ 1);
    fence_tensor_memory_after_barrier();
    return address();
  }

  // The workers get it when the products started so far are done.
  DEVICE void hand_over() {
    if (elected()) arrive_after_products(buffers.summed[index()]);
    ++count;
    dawdle();
  }

  // The issuer's last act.
  DEVICE void close() {
    for (int i = 0; i < Buffers::LENGTH; ++i, ++count) claim();
    __syncwarp();
    free_tensor_memory(buffers.address, TENSOR_MEMORY_COLUMNS);
  }

  // For the workers: calls `use(h, q, fragment)` for the sums of their strip in each of the next buffer's HEIGHT tiles.
  template <int HEIGHT, class Use>
  DEVICE void drain(int strip, Use use) {
    // Beside the strips of two tiles, the registers hold only a few fragments more.
    constexpr int AT_ONCE = HEIGHT == 1 ? TILE_STEPS : 2, LOADS = HEIGHT * TILE_STEPS / AT_ONCE;
    buffers.summed[index()].wait(lap());
    fence_tensor_memory_after_barrier();
    const u32 corner = address() + (16 * strip << 16);
    __syncwarp();
    each<LOADS>([&](int load) {
      const int first = AT_ONCE * load;
      Fragment<float> sums[AT_ONCE];
      each<AT_ONCE / 2>([&](int i) { load_tensor_memory(sums[2 * i].v, corner + 16 * (first + 2 * i)); });
      wait_for_tensor_memory_loads();
      each<8 * AT_ONCE>([&](int i) { pin(sums[i / 8].v[i % 8]); });
      if (load == LOADS - 1) {
        fence_tensor_memory_before_barrier();
        warp_arrive(buffers.drained[index()]);
      }
      each<AT_ONCE>([&](int i) { use((first + i) / TILE_STEPS, (first + i) % TILE_STEPS, sums[i]); });
    });
    ++count;
  }

 private:
  DEVICE u32 index() const { return count % Buffers::LENGTH; }
  DEVICE u32 lap() const { return count / Buffers::LENGTH % 2; }
};
""",
    "product/tensor_memory.cuh": r"""// The tile product by Blackwell's tcgen05, for fp16 parts. The issuer multiplies straight from shared memory into
// tensor memory (sums.cuh), and the workers only subtract the sums.
//
// The slabs have a ring of their own, which the issuer alone empties. So the next task's products run while the workers
// still solve this one with what the other ring brings them, and while they load their next tile.
#pragma once
#include "numerics/split.cuh"
#include "product/slabs.cuh"
#include "product/sums.cuh"

// Stands in for a block's one ring. SlabRing's stages have their operands as `slabs`.
template <class SlabRing, class WorkerRing, int TALLEST>
struct IssuedRings {
  alignas(128) SlabRing for_issuer;
  alignas(128) WorkerRing for_workers;
  SumBuffers<TENSOR_MEMORY_COLUMNS / (TALLEST * TILE), TALLEST * TILE> sums;

  DEVICE void init(int warp) {
    static_assert(SlabRing::LENGTH <= WORKERS + HELPERS);
    if (lane_index() == 0 && warp < SlabRing::LENGTH) for_issuer.filled[warp].init(1), for_issuer.emptied[warp].init(1);
    for_workers.init(warp), sums.init(warp);
  }
};

// By itself it is the cursor of the workers' ring.
template <class SlabRing, class WorkerRing, int TALLEST>
struct Cursor<IssuedRings<SlabRing, WorkerRing, TALLEST>> : Cursor<WorkerRing> {
  using Rings = IssuedRings<SlabRing, WorkerRing, TALLEST>;

  Cursor<SlabRing> slabs;
  SumCursor<decltype(Rings::sums)> sums;

  DEVICE Cursor(Rings& rings) : Cursor<WorkerRing>{rings.for_workers}, slabs{rings.for_issuer}, sums{rings.sums} {}

  template <u32 DEPTH, class Copy>
  DEVICE void fill_slabs(Watch& watch, u32 step, u32 end, Copy copy) {
    slabs.template fill<DEPTH>(watch, step, end, copy);
  }

  // The issuer's elected lane hands back the stage taken last, as soon as the tensor cores have read it.
  DEVICE void release_slabs() { arrive_after_products(slabs.ring.emptied[slabs.place.before(1)]); }

  // The issuer's last act. No arrival may be left under way when the block ends.
  DEVICE void close() {
    for (int i = 0; i < SlabRing::LENGTH; ++i, slabs.place.next())
      slabs.ring.emptied[slabs.place.index].wait(slabs.place.lap ^ 1);
    sums.close();
  }
};

template <class Numerics>
struct TensorMemoryProduct {
  static constexpr bool OPERANDS_IN_REGISTERS = false;

  // `strip` must be the warp's `reachable_strip`.
  template <int HEIGHT, class Cursor>
  static DEVICE void subtract(Floats (&strips)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, bool, int strip) {
    for_steps<Numerics>(strips[0], steps, steps_in_a_sum(steps), [&] {
      cursor.sums.template drain<HEIGHT>(
          strip, [&](int h, int q, const Floats& sums) { strips[h][q] = strips[h][q] + sums * -1.f; });
    });
  }

  // The issuer's side of `subtract`.
  template <class Cursor>
  static DEVICE void issue(Cursor& cursor, int steps, bool symmetric, int height) {
#pragma unroll 1
    for (int step = 0; step < steps;) {
      const u32 sums = cursor.sums.claim();
#pragma unroll 1
      for (const int first = step; step < first + steps_in_a_sum(steps); step += DEPTH) {
        const u32 right = place_of(&cursor.slabs.take().slabs), left = symmetric ? right : right + TILE_ROW;
        fence_tensor_memory_after_barrier();
        if (elected()) {
          multiply(sums, left, right, step > first);
          if (height > 1) multiply(sums + TILE, left + TILE_ROW, right, step > first);
          cursor.release_slabs();
        }
      }
      cursor.sums.hand_over();
    }
  }

 private:
  static constexpr int PARTS = Slabs<Numerics, 1>::PARTS, DEPTH = Slabs<Numerics, 1>::DEPTH;

  // Places in a stage are counted in 16 bytes: one part of a slab, and all that the stage has of one row of tiles.
  static constexpr u32 PART = sizeof(Slab<1>) / 16, TILE_ROW = DEPTH * PARTS * PART;

  // With two parts each step is summed apart, as in `product`, since a longer sum would let the truncation build up.
  static DEVICE int steps_in_a_sum(int steps) { return PARTS == 1 ? steps : 1; }

  // All that a stage has for one tile.
  static DEVICE void multiply(u32 sums, u32 left, u32 right, bool add) {
    const auto term = [&](int mine, int theirs) {
      constexpr u32 PITCH = sizeof(Slab<1>) / (TILE / 8);
      tensor_memory_mma(sums, shared_descriptor(left + mine * PART, PITCH),
                        shared_descriptor(right + theirs * PART, PITCH), instruction_descriptor(FP16), add);
      add = true;
    };
    if constexpr (PARTS == 1) {
      each<DEPTH>([&](int k) { term(k, k); });
    } else {
      if (Numerics::FOURTH) term(LOW, LOW);
      term(LOW, HIGH), term(HIGH, LOW), term(HIGH, HIGH);
    }
  }
};
""",
    "product/warp.cuh": r"""// The tile product by mma.sync, which every card has: each worker loads its own left operand and all the right ones.
#pragma once
#include "product/slabs.cuh"

template <class Numerics>
struct WarpProduct {
  static constexpr bool OPERANDS_IN_REGISTERS = true;

  // Only from the first COUNT fragments of each strip.
  template <int COUNT = TILE_STEPS, class Entries, int HEIGHT, class Cursor>
  static DEVICE void subtract(Entries (&strips)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, bool symmetric,
                              int warp) {
    using Rounded = typename Numerics::Rounded;
    constexpr int DEPTH = Slabs<Numerics, HEIGHT>::DEPTH;
    // Tall tasks are long, and change the sign of their strips twice in place of that of every left operand.
    constexpr bool ADDS = HEIGHT > 1;
    const auto change_signs = [&] {
      if constexpr (ADDS)
        each<HEIGHT * COUNT>([&](int i) { strips[i / COUNT][i % COUNT] = strips[i / COUNT][i % COUNT] * -1.f; });
    };
    if (ADDS && steps == 0) return;
    change_signs();
    for_steps<Numerics>(strips[0], steps, DEPTH, [&] {
      const auto& slabs = cursor.take().slabs;
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        Rounded left[HEIGHT];
        each<HEIGHT>([&](int h) {
          left[h] = (symmetric ? slabs.right : slabs.left[h])[k].template load<ADDS>(warp);
          if (!ADDS) left[h] = Numerics::negated(left[h]);
        });
#pragma unroll
        for (int q = 0; q < COUNT; ++q) {
          // Skipping the quarter above the diagonal is not worth a branch where a product is one instruction.
          if (Rounded::PARTS > 1 && q == TILE_STEPS / 2 && symmetric && warp < q) break;
          const Rounded right = slabs.right[k].load(q);
          each<HEIGHT>([&](int h) { strips[h][q] = Numerics::updated(strips[h][q], left[h], right); });
        }
      }
      cursor.release();
    });
    change_signs();
  }
};
""",
    "product/warpgroup.cuh": r"""// The tile product by Hopper's wgmma, for fp16 parts: four workers multiply 64 rows straight from shared memory.
#pragma once
#include "numerics/split.cuh"
#include "product/slabs.cuh"
#include "ptx/warpgroup_registers.cuh"

template <class Numerics>
struct WarpgroupProduct {
  static constexpr bool OPERANDS_IN_REGISTERS = false;

  template <int HEIGHT, class Cursor>
  static DEVICE void subtract(Floats (&strips)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, bool symmetric,
                              int warp) {
    if (steps == 0) return;
    const u32 half = warp / 4 * PART / 2;
    if constexpr (PARTS == 1)
      subtract_directly(strips, cursor, steps, symmetric, half);
    else
      subtract_step_by_step(strips, cursor, steps, (symmetric ? 0 : TILE_ROW) + half);
  }

  // The same for two tiles side by side, whose stages are SlabsAbreast.
  template <class Cursor>
  static DEVICE void subtract_abreast(Floats (&strips)[2][TILE_STEPS], Cursor& cursor, int steps, int warp) {
    if (steps == 0) return;
    const u32 half = warp / 4 * PART / 2;
    stage_by_stage(strips, cursor, steps, [&] {
      const u32 left = shared_address(&cursor.take()) / 16, right = left + TILE_ROW;
      warpgroup_begin();
      each<DEPTH>([&](int k) { wide_warpgroup_mma(strips[0][0].v, left + half + k * PART, right + 2 * k * PART); });
    });
  }

  // For the depth of one tile, whose left operands the workers hold. Its slabs come in two stages.
  template <class Cursor>
  static DEVICE void subtract_held(Floats (&strip)[TILE_STEPS], const Operand<1> (&left)[TILE_STEPS][1],
                                   Cursor& cursor) {
    constexpr int HALF = TILE_STEPS / 2;
    u32 stages[2];
    for (u32& stage : stages) stage = shared_address(&cursor.take()) / 16;
    pin_all(strip);
    warpgroup_begin();
    each<TILE_STEPS>([&](int k) {
      const u32 right = stages[k / HALF] + k % HALF * PART;
      warpgroup_mma_from_registers<false, TILE, 256, true, -1>(strip[0].v, left[k][0].parts[0], right);
    });
    warpgroup_commit();
    warpgroup_wait<0>();
    pin_all(strip);
    cursor.release_after_wgmma(1), cursor.release_after_wgmma();
  }

 private:
  static constexpr int PARTS = Slabs<Numerics, 1>::PARTS, DEPTH = Slabs<Numerics, 1>::DEPTH;

  // Places in a stage are counted in 16 bytes: one part of a slab, and all that the stage has of one row of tiles.
  static constexpr u32 PART = sizeof(Slab<1>) / 16, TILE_ROW = DEPTH * PARTS * PART;

  // The tensor cores add to the strips themselves, and one stage is multiplied while the next is awaited. `start()`
  // takes a stage and starts its products.
  template <int HEIGHT, class Cursor, class Start>
  static DEVICE void stage_by_stage(Floats (&strips)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, Start start) {
    pin_all(strips);
    int step = 0;
#pragma unroll 1
    do {
      start();
      warpgroup_commit();
      warpgroup_wait<1>();
      if (step > 0) cursor.release_after_wgmma(1);
    } while ((step += DEPTH) < steps);
    warpgroup_wait<0>();
    pin_all(strips);
    cursor.release_after_wgmma();
  }

  template <int HEIGHT, class Cursor>
  static DEVICE void subtract_directly(Floats (&strips)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, bool symmetric,
                                       u32 half) {
    stage_by_stage(strips, cursor, steps, [&] {
      const auto& slabs = cursor.take().slabs;
      const u32 right = shared_address(slabs.right) / 16;
      const u32 left = right + (symmetric ? 0 : slabs.left[0] - slabs.right) * PART + half;
      warpgroup_begin();
      each<DEPTH>([&](int k) {
        each<HEIGHT>(
            [&](int h) { warpgroup_mma<true>(strips[h][0].v, left + h * TILE_ROW + k * PART, right + k * PART); });
      });
    });
  }

  // Each step's products are summed apart, as in `product`, since a longer sum would let the truncation build up.
  template <class Cursor>
  static DEVICE void subtract_step_by_step(Floats (&strips)[1][TILE_STEPS], Cursor& cursor, int steps, u32 left) {
    Floats terms[1][TILE_STEPS] = {};
    // All but the additions is done while the tensor cores work, or the other four workers could not keep them busy.
    u32 stage;
    PhaseBarrier* emptied;
    const auto take = [&] { emptied = &cursor.next_emptied(), stage = shared_address(&cursor.take().slabs) / 16; };
    take();
    int remaining = steps;
    for_steps<Numerics>(strips[0], steps, 1, [&] {
      float* sums = terms[0][0].v;
      pin_all(terms);
      warpgroup_begin();
      if (Numerics::FOURTH) warpgroup_mma<false>(sums, stage + left + PART, stage + PART);
      warpgroup_mma<Numerics::FOURTH>(sums, stage + left + PART, stage);
      warpgroup_mma<true>(sums, stage + left, stage + PART);
      warpgroup_mma<true>(sums, stage + left, stage);
      warpgroup_commit();
      PhaseBarrier& read = *emptied;
      if (--remaining > 0) take();
      warpgroup_wait<0>();
      pin_all(terms);
      Cursor::release_after_wgmma(read);
      each<TILE_STEPS>([&](int q) { strips[0][q] = strips[0][q] + terms[0][q]; });
    });
  }
};
""",
    "ptx/arithmetic.cuh": r"""// Roots, fp16 conversions, and the tensor-core products of one warp.
#pragma once
#include "ptx/base.cuh"

// Without DENORMALS this is one instruction, and a denormal argument counts as zero.
template <bool DENORMALS>
DEVICE float inverse_root(float x) {
  float y;
  if constexpr (DENORMALS)
    asm("rsqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  else
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Right to about 20 bits. A denormal argument counts as zero.
DEVICE double rough_inverse_root(double x) {
  double y;
  asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(x));
  return y;
}

DEVICE u32 pack_halves(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// a * b + c, in each half.
DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// From sm_89 on. Rounds to nearest, and gives 448 for anything larger.
DEVICE u32 pack_e4m3(float first, float second, float third, float fourth) {
  u32 four;
  asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
      " mov.b32 %0, {a, b}; }"
      : "=r"(four)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return four;
}

DEVICE float2 unpack_halves(u32 pair) {
  float2 values;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

// d[0..3] += a (16x16) times b (16x8).
DEVICE void mma(float* d, const uint4& a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same with sums in fp16: `upper` is the pair in d[0] and d[1].
DEVICE void mma_in_halves(u32& upper, u32& lower, const uint4& a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
      : "+r"(upper), "+r"(lower)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
""",
    "ptx/barriers.cuh": r"""// Barriers inside a block.
#pragma once
#include "ptx/base.cuh"

// Racecheck notes a barrier only once a warp has left it, which for a slow warp can be after the others' next accesses.
// So its tests set this to 2: the same warps then meet again at once, under another name, which orders nothing more.
#ifndef MEETINGS
#define MEETINGS 1
#endif

// Warps may meet from different places in the code, which the shorter `bar` forms do not allow.
DEVICE void barrier_sync(int name, int threads) {
  for (int i = 0; i < MEETINGS; ++i) asm volatile("barrier.sync %0, %1;" ::"r"(name + 8 * i), "r"(threads) : "memory");
}

DEVICE void barrier_arrive(int name, int threads) {
  for (int i = 0; i < MEETINGS; ++i)
    asm volatile("barrier.arrive %0, %1;" ::"r"(name + 8 * i), "r"(threads) : "memory");
}

// Under a predicate that is the same in every lane.
DEVICE void barrier_arrive_if(bool wanted, int name, int threads) {
  for (int i = 0; i < MEETINGS; ++i)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p barrier.arrive %1, %2; }" ::"r"(u32(wanted)),
                 "r"(name + 8 * i), "r"(threads)
                 : "memory");
}

// An mbarrier. Some thread must see each phase end before anyone arrives for the next.
struct PhaseBarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  // Frees its memory for another use.
  DEVICE void retire() { asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory"); }

  DEVICE void arrive() {
    asm volatile("{ .reg .b64 s; mbarrier.arrive.shared.b64 s, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }

  // Counts for a whole warp.
  DEVICE void arrive_32_times_if(bool wanted) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared.b64 _, [%1], 32; }" ::"r"(u32(wanted)),
        "r"(shared_address(this))
        : "memory");
#else
    if (!wanted) return;
    // Here an arrival with a count may not be the one that ends the phase.
    asm volatile("{ .reg .b64 s; mbarrier.arrive.noComplete.shared.b64 s, [%0], 31; }" ::"r"(shared_address(this))
                 : "memory");
    arrive();
#endif
  }

  DEVICE bool passed(u32 parity) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }

  DEVICE void wait(u32 parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(this)),
                 "r"(parity)
                 : "memory");
#else
    while (!passed(parity)) __nanosleep(20);
#endif
  }
};
""",
    "ptx/base.cuh": r"""// All inline PTX lies in this folder, behind plain functions. The tests swap each file for a CPU emulation of it.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
#define DEVICE __device__ __forceinline__
#define INLINED __attribute__((always_inline))  // for a lambda too large to be so unasked
#define RARELY_CALLED __device__ __noinline__

template <class Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

// Keeps the compiler from moving the value's definition or its uses across this point.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Holds the warp up for a moment in one call of eight.
DEVICE void pause_at_random() {
  const u32 noise = __shfl_sync(0xffffffff, u32(clock()) * 2654435761u, 0) >> 16;
  if (noise % 8 == 0) __nanosleep(noise / 16);
}

// Sets the registers of each thread in a warpgroup. Except on sm_90a, sm_100a and sm_103a, they stay as launched.
template <int COUNT, bool MORE>
DEVICE void set_registers() {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM103_ALL)
  if constexpr (MORE)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}
""",
    "ptx/cluster.cuh": r"""// Clusters of two blocks, which run at the same time and can write to each other's shared memory. From Hopper on.
// A block counts the bytes that it will get from the other in its own `bulk_commit`.
#pragma once
#include "ptx/copies.cuh"

#define IN_PAIRS __cluster_dims__(2)

// Every thread of both blocks calls the first once it has set up its share of the barriers, and then the second.
DEVICE void arrive_in_pair() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void wait_in_pair() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A whole warp makes one arrival on this barrier in each block.
DEVICE void arrive_in_both(PhaseBarrier& barrier) {
  asm volatile(
      "{ .reg .pred p; .reg .u32 at; setp.lt.u32 p, %1, 2; @p mapa.shared::cluster.u32 at, %0, %1;"
      "@p mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(shared_address(&barrier)),
      "r"(threadIdx.x % 32)
      : "memory");
}

// A bulk copy to the same place in both blocks.
DEVICE void bulk_copy_to_pair(void* to, const void* from, u32 bytes, PhaseBarrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], 3;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&landed))
      : "memory");
}

// From the first block to the second, at the places that these have in the first. The sender does not wait.
DEVICE void send(uint4& to, const uint4& v, PhaseBarrier& landed) {
  asm volatile(
      "{ .reg .u32 to, landed; mapa.shared::cluster.u32 to, %0, 1; mapa.shared::cluster.u32 landed, %1, 1;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%2,%3,%4,%5}, [landed]; }" ::"r"(
          shared_address(&to)),
      "r"(shared_address(&landed)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}
""",
    "ptx/copies.cuh": r"""// Asynchronous copies from global to shared memory.
#pragma once
#include "ptx/barriers.cuh"

template <int BYTES>
DEVICE void copy_async(void* to, const void* from) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES)
                 : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Those lanes of a warp for which `issues_copies()` holds call `bulk_copy` any number of times, then `bulk_commit` with
// the sum of the bytes. That makes one arrival on `landed`, whose phase ends when the bytes are there.
#if __CUDA_ARCH__ >= 900
// Orders plain accesses before bulk copies and wgmma. Naming the space avoids a device-wide memory barrier.
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

DEVICE bool issues_copies() { return elected(); }

DEVICE void bulk_copy(void* to, const void* from, u32 bytes, PhaseBarrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&landed))
      : "memory");
}

DEVICE void bulk_commit(u32 bytes, PhaseBarrier& landed) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&landed)), "r"(bytes)
               : "memory");
}
#else
DEVICE void fence_async_global() {}
DEVICE void fence_async_shared() {}
DEVICE bool elected() { return threadIdx.x % 32 == 0; }
DEVICE bool issues_copies() { return true; }

DEVICE void bulk_copy(void* to, const void* from, u32 bytes, PhaseBarrier&) {
  for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 512)
    copy_async<16>(static_cast<char*>(to) + at, static_cast<const char*>(from) + at);
}

DEVICE void bulk_commit(u32, PhaseBarrier& landed) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
  __syncwarp();
  if (threadIdx.x % 32 == 0) landed.arrive();
}
#endif
""",
    "ptx/memory.cuh": r"""// Loads and stores that plain C++ cannot express.
#pragma once
#include "ptx/base.cuh"

// ---- Shared memory that a bulk copy may overwrite later. The emulator checks these reads for their proxy fence.

DEVICE uint4 load_shared(const uint4* from) { return *from; }

// Four 8x8 fp16 matrices; each lane names one 16-byte row.
DEVICE uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// ---- Loads of what is read once. The rest of the line, which a later load wants, comes to L2 with it.

DEVICE float4 load_once(const float4* from) {
  float4 v;
  asm volatile("ld.global.cs.L2::128B.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

DEVICE double2 load_once(const double2* from) { return __ldcs(from); }

// ---- Stores that are predicated here, since the compiler would branch. Those made `once` leave the caches first.

DEVICE void store_once_if(bool wanted, float* to, const float4& four) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.cs.v4.f32 [%1], {%2,%3,%4,%5}; }" ::"r"(u32(wanted)),
               "l"(to), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
}

DEVICE void store_once_if(bool wanted, double* to, const double2& two) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.cs.v2.f64 [%1], {%2,%3}; }" ::"r"(u32(wanted)),
               "l"(to), "d"(two.x), "d"(two.y));
}

DEVICE void store_if(bool wanted, float* to, const float4& four) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.f32 [%1], {%2,%3,%4,%5}; }" ::"r"(u32(wanted)),
               "l"(to), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
}

DEVICE void store_if(bool wanted, double* to, const double2& two) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f64 [%1], {%2,%3}; }" ::"r"(u32(wanted)), "l"(to),
               "d"(two.x), "d"(two.y));
}

DEVICE void store_if(bool wanted, double* to, double value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.f64 [%1], %2; }" ::"r"(u32(wanted)), "l"(to), "d"(value));
}

DEVICE void store_if(bool wanted, float* to, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.f32 [%1], %2; }" ::"r"(u32(wanted)), "l"(to), "f"(value));
}

// ---- Flags between blocks

DEVICE u32 load_acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE void raise_release(u32* flag, u32 value) {
  asm volatile("red.release.gpu.global.max.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// Returns the word as it was.
DEVICE u64 add_release(u64* word, u64 value) {
  asm volatile("atom.release.gpu.global.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(word) : "memory");
  return value;
}

// Data that another block may be reading or writing at this moment.
DEVICE u32 load_relaxed(const u32* from) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

DEVICE u64 load_relaxed(const u64* from) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

DEVICE uint4 load_relaxed(const uint4* from) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

DEVICE void store_relaxed(u32* to, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

DEVICE void store_relaxed(uint4* to, const uint4& v) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

// ---- Data that nobody will read again

constexpr int L2_LINE = 128;

// L2 may drop this line without writing it back, which leaves its contents undefined.
DEVICE void discard_line(void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }
""",
    "ptx/mma_float64.cuh": r"""// Products on the float64 tensor cores.
#pragma once
#include "ptx/base.cuh"

// d[0..3] += a (16x8) times b (8x8). Of each operand, a lane holds the depths lane % 4 and lane % 4 + 4.
DEVICE void mma_float64(double* d, const double (&a)[4], double b0, double b1) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(i < 2 ? b0 : b1));
#endif
}
""",
    "ptx/prefetch.cuh": r"""// A hint for memory that will be read soon.
#pragma once
#include "ptx/base.cuh"

// The 128 bytes around that address.
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
""",
    "ptx/tensor_memory.cuh": r"""// Blackwell's tcgen05 products, and the tensor memory that holds their sums: 128 lanes by 512 columns of 32 bits for a
// block. An address there is its lane times 2^16 plus its column. Only sm_100a and sm_103a have these instructions.
#pragma once
#include "ptx/barriers.cuh"

// A whole warp takes columns, once in a block's life. Their address appears in shared memory.
DEVICE void allocate_tensor_memory(u32* address, u32 columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(shared_address(address)),
               "r"(columns)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

// A whole warp must give them back before the block ends.
DEVICE void free_tensor_memory(u32 address, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns) : "memory");
}

// A barrier orders two threads' work on tensor memory only if the first fences before it, and the second after it.
DEVICE void fence_tensor_memory_before_barrier() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
DEVICE void fence_tensor_memory_after_barrier() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// One thread starts sums = (add ? sums : 0) + left times right transposed, on 16-bit operands in shared memory.
// Products into the same sums run in order.
DEVICE void tensor_memory_mma(u32 sums, u64 left, u64 right, u32 instruction, bool add) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p; }"
               :
               : "r"(sums), "l"(left), "l"(right), "r"(instruction), "r"(u32(add))
               : "memory");
}

// The same with the left operand in tensor memory: a row in each lane, and two numbers in each of 8 columns.
DEVICE void tensor_memory_mma_on_stored(u32 sums, u32 left, u64 right, u32 instruction, bool add) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, p; }"
               :
               : "r"(sums), "r"(left), "l"(right), "r"(instruction), "r"(u32(add))
               : "memory");
}

// Makes one arrival once all products that this thread has started are done. It includes the fence before a barrier.
DEVICE void arrive_after_products(PhaseBarrier& barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
               :
               : "r"(shared_address(&barrier))
               : "memory");
}

// A whole warp starts to load 16 lanes by 32 columns into d[0..15], in the order in which mma.sync leaves its sums.
// Warp w reaches only the 32 lanes from 32 * (w % 4) on.
DEVICE void load_tensor_memory(float* d, u32 address) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x4.b32 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, [%16];"
               : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]),
                 "=f"(d[8]), "=f"(d[9]), "=f"(d[10]), "=f"(d[11]), "=f"(d[12]), "=f"(d[13]), "=f"(d[14]), "=f"(d[15])
               : "r"(address)
               : "memory");
}

DEVICE void wait_for_tensor_memory_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }

// A whole warp starts to store 16 lanes by 8 columns, from the order in which mma.sync takes its left operand.
DEVICE void store_tensor_memory(u32 address, const uint4& left) {
  asm volatile("tcgen05.st.sync.aligned.16x128b.x2.b32 [%0], {%1,%2,%3,%4};"
               :
               : "r"(address), "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w)
               : "memory");
}

DEVICE void wait_for_tensor_memory_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }
""",
    "ptx/warpgroup.cuh": r"""// The tensor-core products of four warps together, which only sm_90a has.
#pragma once
#include "ptx/base.cuh"

DEVICE void warpgroup_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The operand at a shared address, counted in 16 bytes: unswizzled 8x8 core matrices, 128 bytes apart along the depth
// and 256 along the rows.
DEVICE u64 operand_descriptor(u32 sixteens) { return u64(sixteens + (8u << 16)) | u64(16) << 32; }

#define EIGHT(d, i)                                                                                           \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])

// d[0..63] = (ADD ? d : 0) - left (64x16) times right (128x16) transposed, both in shared memory.
template <bool ADD>
DEVICE void warpgroup_mma(float* d, u32 left, u32 right) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
      "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, %64, %65, %66, -1, 1, 0, 0;"
      : EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24), EIGHT(d, 32), EIGHT(d, 40), EIGHT(d, 48), EIGHT(d, 56)
      : "l"(operand_descriptor(left)), "l"(operand_descriptor(right)), "n"(int(ADD)));
}

// d[0..127] -= left (64x16) times right (256x16) transposed.
DEVICE void wide_warpgroup_mma(float* d, u32 left, u32 right) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {"
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
      "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69,%70,%71,"
      "%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"
      "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"
      "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
      "}, %128, %129, 1, -1, 1, 0, 0;"
      : EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24), EIGHT(d, 32), EIGHT(d, 40), EIGHT(d, 48), EIGHT(d, 56),
        EIGHT(d, 64), EIGHT(d, 72), EIGHT(d, 80), EIGHT(d, 88), EIGHT(d, 96), EIGHT(d, 104), EIGHT(d, 112),
        EIGHT(d, 120)
      : "l"(operand_descriptor(left)), "l"(operand_descriptor(right)));
}
""",
    "ptx/warpgroup_registers.cuh": r"""// The products of four warps together whose left operand is in registers, which only sm_90a has.
#pragma once
#include "ptx/warpgroup.cuh"

// Keeps the compiler from moving the registers' definitions or uses across this point.
DEVICE void pin(uint4& words) {
  asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)::"memory");
}

#define SUMS_TO_32                                                                         \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
  "%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_TO_64                                                                    \
  SUMS_TO_32                                                                          \
      ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50," \
      "%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define THIRTY_TWO(d, i) EIGHT(d, i), EIGHT(d, i + 8), EIGHT(d, i + 16), EIGHT(d, i + 24)
#define OPERANDS "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(descriptor), "n"(int(ADD)), "n"(SIGN)

// d[0..ROWS / 2 - 1] = (ADD ? d : 0) + SIGN left (64x16) times right (ROWS x 16) transposed, in bfloat16 or else fp16.
//
// `right` is a shared address counted in 16 bytes. Its 8x8 core matrices are 128 bytes apart along the depth, and
// PITCH bytes along the rows.
template <bool BFLOAT, int ROWS, int PITCH, bool ADD, int SIGN = 1>
DEVICE void warpgroup_mma_from_registers(float* d, const uint4& left, u32 right) {
  static_assert(ROWS == 128 || (ROWS == 64 && BFLOAT));
  const u64 descriptor = u64(right + (8u << 16)) | u64(PITCH / 16) << 32;
  if constexpr (ROWS == 64)
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" SUMS_TO_32
                 "}, {%32,%33,%34,%35}, %36, %37, %38, 1, 0;"
                 : THIRTY_TWO(d, 0)
                 : OPERANDS);
  else if constexpr (BFLOAT)
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" SUMS_TO_64
                 "}, {%64,%65,%66,%67}, %68, %69, %70, 1, 0;"
                 : THIRTY_TWO(d, 0), THIRTY_TWO(d, 32)
                 : OPERANDS);
  else
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" SUMS_TO_64
                 "}, {%64,%65,%66,%67}, %68, %69, %70, 1, 0;"
                 : THIRTY_TWO(d, 0), THIRTY_TWO(d, 32)
                 : OPERANDS);
}

#undef SUMS_TO_32
#undef SUMS_TO_64
#undef THIRTY_TWO
#undef OPERANDS
""",
    "tile/advance.cuh": r"""// Subtracts one solved step from the rest of a strip.
#pragma once
#include "tile/operand.cuh"

template <class Numerics>
using Stored = StoredOperand<Numerics::Precise::PARTS>;

// Drops each strip's first fragment and moves the `remaining` others up, adding its `left` times `right[0]`, `right[1]`
// and so on. Loops over steps then stay rolled, which the instruction cache needs. Fragments go several to a branch, so
// some past the end may be updated too. Shared memory's bandwidth sets the pace here, so where four go together their
// operands are not read.
template <class Numerics, int HEIGHT = 1, class Entries, int COUNT, class Rounded>
DEVICE void advance(Entries (*strips)[COUNT], int remaining, const Rounded* left, const Stored<Numerics>* right) {
  constexpr int TOGETHER = Rounded::PARTS == 1 ? 4 : 2;
#pragma unroll
  for (int q = 1; q < COUNT; ++q) {
    if (q % TOGETHER == 1 && q > 1 && q > remaining) break;
    const Rounded operand = TOGETHER == 2 || q <= remaining ? load<Rounded>(right[q - 1]) : Rounded{};
    each<HEIGHT>([&](int h) { strips[h][q - 1] = Numerics::updated(strips[h][q], left[h], operand); });
  }
}

// The same for a warp with registers to spare. It reads the operands ahead, and one branch leads to all its updates,
// whose latencies then overlap.
template <class Numerics, int COUNT>
struct RoomyAdvance {
  using Rounded = typename Numerics::Rounded;
  static constexpr int EARLY = 2;
  int remaining;
  const Stored<Numerics>* right;
  Rounded early[EARLY];

  DEVICE RoomyAdvance(int remaining, const Stored<Numerics>* right) : remaining(remaining), right(right) {
    each<EARLY>([&](int q) { early[q] = load<Rounded>(right[q]); });
  }

  template <int UPDATES = COUNT - 1, class Entries>
  DEVICE void operator()(Entries (&strip)[COUNT], const Rounded& left) const {
    if (remaining > max(UPDATES - 2, 0))
      each<UPDATES>([&](int q) {
        strip[q] = Numerics::updated(strip[q + 1], left, q < EARLY ? early[q] : load<Rounded>(right[q]));
      });
    else if constexpr (UPDATES > 2)
      operator()<UPDATES - 2>(strip, left);
  }
};
""",
    "tile/beneath.cuh": r"""// Solves strips that lie beneath a diagonal tile, in step with the warps of the same block that are factoring it.
#pragma once
#include "tile/diagonal.cuh"

// For the warps past the tile's own, which have counted them among their `warps` in `factor_tile`. Each solved
// fragment goes to `keep(p, X)`, as a left operand. After the last, the warp meets no barrier.
template <class Numerics, int STEPS, class Entries, class Keep>
DEVICE void solve_beneath_tile(Entries (&fragments)[STEPS], const DiagonalScratch<Numerics, STEPS>& scratch, int warps,
                               Keep keep) {
#pragma unroll 1
  for (int p = 0;; ++p) {
    const Elimination<Numerics>& pivots = scratch.eliminations[p];
    const auto b = Numerics::right_hand_side(fragments[0]);
    barrier_sync(PIVOTS_READY, 32 * (warps - p));
    const auto left =
        Numerics::rounded(Numerics::solve(fragments[0], b, pivots.inverse(), [&] { return pivots.negated_lower(); }));
    keep(p, left);
    if (p == STEPS - 1) return;
    barrier_sync(PANEL_READY, 32 * (warps - p - 1));
    advance<Numerics>(&fragments, STEPS - 1 - p, &left, scratch.panel);
  }
}
""",
    "tile/diagonal.cuh": r"""// Factors a diagonal tile held as one strip a warp, 16 columns a step.
//
// In step p, warp p eliminates its pivot fragment, the one on the diagonal, and inverts it on the way. Each warp below
// solves its fragment with that inverse and shares it. Warp p + 1 then updates its pivot fragment from its own
// registers and starts its elimination at once; the others update the rest of their strips meanwhile.
//
// Here and below the diagonal, a solved fragment is stored exactly as the updates see it, after rounding. Its rounding
// error then shows in the residual of that fragment alone, instead of adding up in every fragment that it updates.
#pragma once
#include "ptx/barriers.cuh"
#include "tile/advance.cuh"
#include "tile/elimination.cuh"
#include "tile/sound.cuh"

template <class Numerics, int STRIP_COUNT>
struct DiagonalScratch {
  Elimination<Numerics> eliminations[STRIP_COUNT];
  Stored<Numerics> panel[STRIP_COUNT];  // step p keeps the fragment of warp p + 1 + i at i

  // For the last warp, once it has finished: the first of the tile's `rows` whose pivot failed, or `rows`.
  DEVICE int first_failure(int rows) const {
    u32 first = rows;
    for (int row = lane_index(); row < first; row += 32)
      if (!is_sound(eliminations[row / 16].diagonal(row % 16))) first = row;
    return __reduce_min_sync(ALL_LANES, first);
  }

  // No step needs the panel's last slot, and one warp eliminates at a time.
  DEVICE auto* backup() { return reinterpret_cast<typename Numerics::Real*>(panel + STRIP_COUNT - 1); }
};

// The same where pivot fragments are inverted as in newton.cuh.
template <class Numerics, int STRIP_COUNT>
struct IterationScratch {
  Stored<Numerics> inverses[STRIP_COUNT], pivots[STRIP_COUNT], solved[STRIP_COUNT];
  Elimination<Numerics> elimination;  // for a fragment on which the iteration fails

  // Of step p.
  DEVICE Stored<Numerics>& inverse(int p) { return inverses[p]; }
  DEVICE Stored<Numerics>& pivot(int p) { return pivots[p]; }
  DEVICE Stored<Numerics>* panel(int) { return solved; }
};

// What `factor_tile` tells a caller that only wants the result: each finished fragment p, by `keep(p, fragment, left)`,
// where `left` is false for the one on the diagonal.
template <class Keep>
struct Keeper {
  static constexpr bool PUBLISHES = false;
  Keep keep;

  DEVICE Keeper(Keep keep) : keep(keep) {}
};

// The first `warps` warps call this, each after `prepare()` on its own Elimination, and with what earlier updates have
// `omitted`. The listener is a Keeper or, if it PUBLISHES, also has these, which run as soon as can be:
//
//   eliminated(own)   the warp's Elimination is done; returns its lower()
//   solved(p, X)      a fragment, as the right operand -X
template <class Numerics, int STRIP_COUNT, class Entries, class Listener>
DEVICE void factor_tile(Entries (&fragments)[STRIP_COUNT], typename Numerics::Omitted omitted,
                        DiagonalScratch<Numerics, STRIP_COUNT>& scratch, int warp, int warps, Listener listener) {
  using Rounded = typename Numerics::Rounded;
  constexpr bool PUBLISHES = Listener::PUBLISHES;
  // Threads at the barriers of step p.
  const auto at_pivots = [&](int p) { return 32 * (warps - p); };
  const auto at_panel = [&](int p) { return 32 * (warps - p - 1); };

  Rounded left = {};
  bool repeating = false;  // whether the errors of approximate roots would repeat, and add up
  const auto solve_and_share = [&](int p) {
    const Elimination<Numerics>& pivots = scratch.eliminations[p];
    const auto b = Numerics::right_hand_side(fragments[0]);
    repeating = Numerics::repeats_errors(b);
    // The count depends on `b` by a term that is always zero, as the assembler would otherwise put off making `b` until
    // after the wait, where it would lengthen the chain.
    const uint4& last = b.parts[b.PARTS - 1];
    barrier_sync(PIVOTS_READY, at_pivots(p) + ((last.x | last.y | last.z | last.w) & warp >> 5));
    left =
        Numerics::rounded(Numerics::solve(fragments[0], b, pivots.inverse(), [&] { return pivots.negated_lower(); }));
    store(scratch.panel[warp - p - 1], Numerics::negated(left));
    omitted.add(left);
  };
  if constexpr (STRIP_COUNT > 1) {
#pragma unroll 1
    for (int p = 0; STRIP_COUNT > 2 && p < warp - 1; ++p) {
      solve_and_share(p);
      if constexpr (PUBLISHES) listener.solved(p, Numerics::negated(left));
      listener.keep(p, Numerics::value(left), true);
      barrier_sync(PANEL_READY, at_panel(p));
      if constexpr (Numerics::IN_LAPS)  // whose registers are free by now
        RoomyAdvance<Numerics, STRIP_COUNT>(warp - p, scratch.panel)(fragments, left);
      else
        advance<Numerics>(&fragments, warp - p, &left, scratch.panel);
    }
    if (warp > 0) {  // from here on, this warp is the chain
      solve_and_share(warp - 1);
      fragments[0] = Numerics::updated_promptly(fragments[1], left, Numerics::negated(left));
      barrier_arrive(PANEL_READY, at_panel(warp - 1));
      if constexpr (PUBLISHES) listener.solved(warp - 1, Numerics::negated(left));
    }
  }
  omitted.subtract_from(fragments[0]);
  const bool doubtful = scratch.eliminations[warp].factor(fragments[0], scratch.backup(), repeating);
  barrier_arrive_if(!doubtful, PIVOTS_READY, at_pivots(warp));  // ahead of the branch, which would delay the chain
  if (__builtin_expect(doubtful, 0)) {
    scratch.eliminations[warp].factor_exactly(scratch.backup());
    barrier_arrive(PIVOTS_READY, at_pivots(warp));
  }

  Entries lower = {};
  if constexpr (PUBLISHES) lower = listener.eliminated(scratch.eliminations[warp]);
  if (warp > 0) listener.keep(warp - 1, Numerics::value(left), true);
  listener.keep(warp, PUBLISHES ? lower : scratch.eliminations[warp].lower(), false);
}
""",
    "tile/elimination.cuh": r"""// Factors and inverts one pivot fragment, a row to a lane.
#pragma once
#include "tile/operand.cuh"
#include "tile/pivots.cuh"

// The shared memory in which one pivot fragment goes through `eliminate`. Lanes 16 to 31 carry an identity, which comes
// out as the inverse.
template <class Numerics>
struct Elimination {
  using Real = typename Numerics::Real;
  using Precise = typename Numerics::Precise;

  // The cells hold rows before and columns after. Both pitches are free of bank conflicts.
  static constexpr int ROW_PITCH = 16 + PIECE<Real>, COLUMN_PITCH = 32 + 4 * PIECE<Real>;
  Real cell[16 * COLUMN_PITCH];

  DEVICE void prepare() {
    const int row = lane_index() / 2;
    each<8 / PIECE<Real>>([&](int i) {
      const int k = lane_index() % 2 * 8 + PIECE<Real> * i;
      piece_at(cell + (16 + row) * ROW_PITCH + k) =
          piece_of<Real>([&](int c) { return k + c == row ? Numerics::INVERSE_SCALE : Real(0); });
    });
  }

  // Returns whether `factor_exactly` must follow, which the caller may know already. `backup` is room for 256 entries,
  // from which that then starts. See `eliminate` for AHEAD; a slower root hides the shuffle anyway.
  template <int AHEAD = sizeof(Real) == 8 ? 1 : 2>
  DEVICE bool factor(const Fragment<Real>& fragment, Real* backup, bool exactly = false) {
    if (__builtin_expect(exactly, 0)) return fragment.write(backup, 16), true;
    const u32 least = pass<false, AHEAD>(fragment, backup);
    return DOUBTS && __any_sync(ALL_LANES, least < rank_of(Numerics::DOUBTFUL_PIVOT));
  }

  // Out of line, so that it takes no registers from the usual path.
  RARELY_CALLED void factor_exactly(Real* backup) {
    prepare();
    pass<true, 1>(Fragment<Real>::read(backup, 16), backup);
  }

  DEVICE Real diagonal(int i) const { return cell[i * (COLUMN_PITCH + 1)]; }

  DEVICE Fragment<Real> lower() const {
    Fragment<Real> fragment;
    each<8>([&](int i) {
      const int row = fragment.row(i / 4), column = fragment.column(i % 4);
      const Real value = cell[column * COLUMN_PITCH + row];
      fragment.at(i / 4, i % 4) = column <= row ? value : Real(0);
    });
    return fragment;
  }

  // The two right operands of a solve.
  DEVICE Precise inverse() const {
    return Numerics::flipped(Numerics::precise(Fragment<Real>::read(cell + 16, COLUMN_PITCH)));
  }
  DEVICE Precise negated_lower() const { return Numerics::negated(Numerics::precise(lower())); }

 private:
  static constexpr bool DOUBTS = Numerics::DOUBTFUL_PIVOT > 0;

  template <bool EXACT, int AHEAD>
  DEVICE u32 pass(const Fragment<Real>& fragment, Real* backup) {
    fragment.write(cell, ROW_PITCH);
    __syncwarp();
    const Corner<Real> corner = {cell[0], cell[ROW_PITCH], cell[ROW_PITCH + 1]};
    const Real diagonal = cell[lane_index() % 16 * (ROW_PITCH + 1)];
    Real a[16];
#pragma unroll
    for (int k = 0; k < 16; k += PIECE<Real>) load_piece(a + k, cell + lane_index() * ROW_PITCH + k);
    __syncwarp();
    if constexpr (DOUBTS && !EXACT) fragment.write(backup, 16);
    return eliminate<32, COLUMN_PITCH, AHEAD, EXACT, false>(a, diagonal, corner, cell);
  }
};
""",
    "tile/fragment.cuh": r"""// A fragment is 16x16 entries in the registers of one warp, as tensor cores lay out their sums: each lane has four
// columns of two rows.
//
// For floats, rows and columns are both permuted against the hardware's numbering, which no product can see. That makes
// a lane's four columns adjacent, so that they are one piece. Doubles have two pieces a row as they are.
#pragma once
#include "tile/piece.cuh"

constexpr int TILE = 128;      // rows and columns
constexpr int TILE_STEPS = 8;  // a step is 16 columns

template <class Real>
struct Fragment {
  static constexpr bool PERMUTED = PIECE<Real> == 4;
  static constexpr int PIECES = 8 / PIECE<Real>;  // in a lane

  Real v[8];

  // This lane's rows, for `half` 0 and 1, and its columns, for `c` from 0 to 3.
  static DEVICE int row(int half) {
    return (PERMUTED ? lane_index() / 8 * 4 + lane_index() / 4 % 2 : lane_index() / 4) + row_offset(half);
  }
  static DEVICE int column(int c) { return lane_index() % 4 * PIECE<Real> + column_offset(c); }
  static DEVICE constexpr int row_offset(int half) { return half * (PERMUTED ? 2 : 8); }
  static DEVICE constexpr int column_offset(int c) { return PERMUTED ? c : c / 2 * 8 + c % 2; }

  DEVICE Real& at(int half, int c) { return v[c / 2 * 4 + 2 * half + c % 2]; }
  DEVICE Real at(int half, int c) const { return v[c / 2 * 4 + 2 * half + c % 2]; }

  // Piece i starts at this `half` and `c`.
  static DEVICE constexpr int half_of_piece(int i) { return i * PIECE<Real> / 4; }
  static DEVICE constexpr int c_of_piece(int i) { return i * PIECE<Real> % 4; }

  DEVICE Piece<Real> piece(int i) const {
    return piece_of<Real>([&](int k) { return at(half_of_piece(i), c_of_piece(i) + k); });
  }

  DEVICE void set_piece(int i, const Piece<Real>& piece) {
    each<PIECE<Real>>([&](int k) { at(half_of_piece(i), c_of_piece(i) + k) = entry_of(piece, k); });
  }

  // From and to shared memory, where rows start on 16 bytes and are `pitch` entries apart.
  static DEVICE Fragment read(const Real* corner, int pitch) {
    Fragment fragment;
    each<PIECES>([&](int i) { fragment.set_piece(i, piece_at(corner + place_of_piece(i, pitch))); });
    return fragment;
  }

  DEVICE void write(Real* corner, int pitch) const {
    each<PIECES>([&](int i) { piece_at(corner + place_of_piece(i, pitch)) = piece(i); });
  }

 private:
  static DEVICE int place_of_piece(int i, int pitch) { return row(half_of_piece(i)) * pitch + column(c_of_piece(i)); }
};

template <class Real>
DEVICE Fragment<Real> operator+(Fragment<Real> sum, const Fragment<Real>& term) {
  each<8>([&](int i) { sum.v[i] += term.v[i]; });
  return sum;
}

template <class Real>
DEVICE Fragment<Real> operator*(Fragment<Real> fragment, Real factor) {
  each<8>([&](int i) { fragment.v[i] *= factor; });
  return fragment;
}

// The diagonal entry of this lane's row `half`, in the eight lanes that hold it: those with lane % 4 == lane / 8.
DEVICE float on_diagonal(const Fragment<float>& fragment, int half) {
  return lane_index() & 4 ? fragment.at(half, 2 * half + 1) : fragment.at(half, 2 * half);
}
""",
    "tile/layouts.cuh": r"""// How a matrix lies in memory, and how a lane moves its share of a fragment. Each way has MOVES loads or stores of
// WIDTH entries. Move i starts in row `row() + down(i)` and column `column() + across(i)` of the fragment. Between
// `moved` and the fragment's own order, `sorted` and `unsorted` convert.
#pragma once
#include "tile/fragment.cuh"

// By rows. Where they start on 16 bytes, a lane moves its own pieces. Elsewhere it can only move single entries, and
// neighbouring lanes should touch neighbouring addresses, so a fragment is put in order by a trip through shared
// memory.
template <class Real, bool BY_PIECE>
struct ByRows {
  using Entries = Fragment<Real>;
  static constexpr bool COLUMNS = false;
  static constexpr int WIDTH = BY_PIECE ? PIECE<Real> : 1, MOVES = 8 / WIDTH;

  static DEVICE int row() { return BY_PIECE ? Entries::row(0) : lane_index() / 16; }
  static DEVICE int column() { return BY_PIECE ? Entries::column(0) : lane_index() % 16; }
  static DEVICE constexpr int down(int i) { return BY_PIECE ? Entries::row_offset(Entries::half_of_piece(i)) : 2 * i; }
  static DEVICE constexpr int across(int i) { return BY_PIECE ? Entries::column_offset(Entries::c_of_piece(i)) : 0; }

  static DEVICE Real& moved(Entries& fragment, int i, int k) {
    return BY_PIECE ? fragment.at(Entries::half_of_piece(i), Entries::c_of_piece(i) + k) : fragment.v[i];
  }

  static DEVICE Entries sorted(const Entries& loaded, Real* cell) {
    if constexpr (BY_PIECE) return loaded;
    __syncwarp();
    each<8>([&](int i) { cell[32 * i + lane_index()] = loaded.v[i]; });
    __syncwarp();
    return Entries::read(cell, 16);
  }

  static DEVICE Entries unsorted(Entries fragment, Real* cell) {
    if constexpr (BY_PIECE) return fragment;
    __syncwarp();
    fragment.write(cell, 16);
    __syncwarp();
    each<8>([&](int i) { fragment.v[i] = cell[32 * i + lane_index()]; });
    return fragment;
  }
};

// By columns. A lane moves its own entries singly, which for doubles fills whole sectors. For floats in columns that
// start on 16 bytes, two lanes first swap half of theirs, so that each has four adjacent rows of two columns.
template <class Real, bool BY_PIECE>
struct ByColumns {
  using Entries = Fragment<Real>;
  static constexpr bool COLUMNS = true, SWAPS = BY_PIECE && Entries::PERMUTED;
  static constexpr int WIDTH = SWAPS ? 4 : 1, MOVES = 8 / WIDTH;

  static DEVICE int row() { return Entries::row(0) - SWAPS * odd(); }
  static DEVICE int column() { return Entries::column(0) + 2 * SWAPS * odd(); }
  static DEVICE constexpr int down(int i) { return SWAPS ? 0 : Entries::row_offset(i % 2); }
  static DEVICE constexpr int across(int i) { return SWAPS ? i : Entries::column_offset(i / 2); }

  static DEVICE Real& moved(Entries& fragment, int i, int k) {
    return SWAPS ? fragment.at(k / 2, k % 2 * 2 + i) : fragment.at(i % 2, i / 2);
  }

  static DEVICE Entries sorted(Entries fragment, Real*) {
    each<4 * SWAPS>([&](int i) {
      Real &first = fragment.at(i / 2, i % 2), &second = fragment.at(i / 2, 2 + i % 2);
      const Real received = __shfl_xor_sync(ALL_LANES, odd() ? first : second, 4);
      first = odd() ? received : first, second = odd() ? second : received;
    });
    return fragment;
  }

  static DEVICE Entries unsorted(const Entries& fragment, Real* cell) { return sorted(fragment, cell); }

 private:
  static DEVICE int odd() { return lane_index() / 4 % 2; }
};

// How far an entry lies from a matrix's first.
template <bool COLUMNS, class Index>
DEVICE Index place_of(Index row, Index column, Index n) {
  return COLUMNS ? column * n + row : row * n + column;
}
""",
    "tile/newton.cuh": r"""// Fast precision's inverse factor of a pivot fragment, by Newton's iteration on the tensor cores. Where the columns are
// weakly coupled, a few rounds of products replace sixteen pivots that each wait for the last.
//
// D is a diagonal matrix that brings the fragment A near the identity, and W = I + Y is lower triangular. The error is
// E = W D A D W' - I, and F is its lower triangle with half its diagonal, so that E = F + F'. The round W <- (I - F) W
// squares that error. E and Y are small, so fp16 is enough for them.
#pragma once
#include "numerics/halves.cuh"

// The diagonal of D, for this lane's rows and columns.
struct Balance {
  float rows[2];
  float4 columns;

  // `near` need only have about the diagonal of A.
  DEVICE explicit Balance(const Floats& near) {
    const int lane = lane_index();
    float own[2];
    each<2>([&](int half) {
      own[half] = inverse_root<false>(on_diagonal(near, half));
      rows[half] = __shfl_sync(ALL_LANES, own[half], lane / 8 * 9 + (lane & 4));
    });
    columns = piece_of<float>([&](int c) { return __shfl_sync(ALL_LANES, own[c / 2], lane % 4 * 9 + c % 2 * 4); });
  }
};

// The fragment with one value below its diagonal, one on it and one above.
DEVICE Floats by_triangles(float below, float on, float above) {
  Floats fragment;
  each<8>([&](int i) {
    const int row = Floats::row(i / 4), column = Floats::column(i % 4);
    fragment.at(i / 4, i % 4) = row > column ? below : row == column ? on : above;
  });
  return fragment;
}

DEVICE Floats lower_triangle(Floats fragment) {
  each<8>([&](int i) {
    if (Floats::row(i / 4) < Floats::column(i % 4)) fragment.at(i / 4, i % 4) = 0;
  });
  return fragment;
}

// The symmetric fragment with this lower triangle, by way of some `room` in shared memory.
DEVICE Floats mirrored(Floats fragment, StoredOperand<2>& room) {
  float* cells = reinterpret_cast<float*>(&room);
  fragment.write(cells, 16);
  __syncwarp();
  each<8>([&](int i) {
    const int row = Floats::row(i / 4), column = Floats::column(i % 4);
    if (row < column) fragment.at(i / 4, i % 4) = cells[16 * column + row];
  });
  __syncwarp();
  return fragment;
}

// Fragments in fp16 are left operands here, which is also how the tensor cores return their sums.
class Newton {
 public:
  using Shares = Operand<2>;  // of each entry of E, in -F and in F'

  // Constants, which a caller can make ahead of time.
  static DEVICE Shares shares() { return {halves_of(by_triangles(-1, -0.5f, 0)), halves_of(by_triangles(0, 0.5f, 1))}; }

  DEVICE explicit Newton(const Shares& shares) : less_lower(shares.parts[0]), upper(shares.parts[1]) {}

  // Finds Y for a symmetric `a`, and returns whether it is both accurate and small.
  DEVICE bool invert(Floats a, const Balance& balance, uint4& y) {
    const Floats identity = by_triangles(0, 1, 0);
    each<8>([&](int i) {
      float& entry = a.at(i / 4, i % 4);
      entry = fma(entry, balance.rows[i / 4] * entry_of(balance.columns, i % 4), -identity.at(i / 4, i % 4));
    });
    error = halves_of(a);
    transposed = times(error, negative(upper));
    next_error();
#pragma unroll 1
    for (int rounds = 2;; ++rounds) {
      transposed = added(times(error, negative(upper), transposed), transposed, times(error, less_lower));
      next_error();
      // The last round needs no next error, and gives Y in place of Y'.
      y = added(times(error, less_lower), times(error, less_lower, halves_of(identity)), transposed);
      if (!__any_sync(ALL_LANES, too_large())) return true;
      if (rounds == MOST_ROUNDS) return false;
    }
  }

 private:
  static constexpr int MOST_ROUNDS = 3;  // before the last. A fragment that needs more collects too much rounding.

  uint4 less_lower, upper;
  uint4 error, transposed;  // E, and Y'

  static DEVICE uint4 negative(const uint4& a) {
    constexpr u32 SIGNS = 0x80008000;
    return {a.x ^ SIGNS, a.y ^ SIGNS, a.z ^ SIGNS, a.w ^ SIGNS};
  }

  // Entry by entry.
  static DEVICE uint4 times(const uint4& a, const uint4& b, const uint4& plus = {}) {
    return {fma_halves(a.x, b.x, plus.x), fma_halves(a.y, b.y, plus.y), fma_halves(a.z, b.z, plus.z),
            fma_halves(a.w, b.w, plus.w)};
  }

  // sum + left times right transposed.
  static DEVICE uint4 added(uint4 sum, const uint4& left, const uint4& right) {
    mma_in_halves(sum.x, sum.y, left, right.x, right.z);
    mma_in_halves(sum.z, sum.w, left, right.y, right.w);
    return sum;
  }

  // It is P - (F' + P) F', where P = -F E.
  DEVICE void next_error() {
    const uint4 less_f = times(error, less_lower), p = added({}, less_f, error);
    error = added(p, times(error, upper, p), less_f);
  }

  static DEVICE u32 squares(const uint4& a) {
    return fma_halves(a.x, a.x, fma_halves(a.y, a.y, fma_halves(a.z, a.z, fma_halves(a.w, a.w, 0))));
  }

  // In each half of a lane, the squares of E may come to 2^-14, so that the last round leaves errors under 2^-12. Those
  // of Y may come to 1/2, past which its rounding would show. Any fp16 from 2 up has the same high bit, as has NaN.
  DEVICE bool too_large() const {
    constexpr u32 FOUR = 0x44004400, TWO_TO_THE_15 = 0x78007800, TWO = 0x40004000;
    return fma_halves(squares(error), TWO_TO_THE_15, fma_halves(squares(transposed), FOUR, 0)) & TWO;
  }
};
""",
    "tile/operand.cuh": r"""// An operand is a fragment in the form that tensor cores multiply: some parts of 16 bytes in each lane. What the parts
// mean is up to the numerics; here they are only moved.
//
// Whatever is called `publish` or `peek` works on global memory, and the two may race with each other.
#pragma once
#include "ptx/memory.cuh"
#include "tile/fragment.cuh"

template <int COUNT>
struct Operand {
  static constexpr int PARTS = COUNT;
  uint4 parts[COUNT];
};

// Room for an operand of up to PARTS parts. A reader may take fewer parts than were written.
template <int PARTS>
struct StoredOperand {
  uint4 parts[PARTS][32];
};

// From shared memory.
template <class Wanted, int ROOM>
DEVICE Wanted load(const StoredOperand<ROOM>& stored) {
  Wanted operand;
  each<Wanted::PARTS>([&](int i) { operand.parts[i] = load_shared(stored.parts[i] + lane_index()); });
  return operand;
}

template <int ROOM, int PARTS>
DEVICE void store(StoredOperand<ROOM>& stored, const Operand<PARTS>& operand) {
  each<PARTS>([&](int i) { stored.parts[i][lane_index()] = operand.parts[i]; });
}

template <class Wanted, int ROOM>
DEVICE Wanted peek(const StoredOperand<ROOM>& stored) {
  Wanted operand;
  each<Wanted::PARTS>([&](int i) { operand.parts[i] = load_relaxed(stored.parts[i] + lane_index()); });
  return operand;
}

template <int ROOM, int PARTS>
DEVICE void publish(StoredOperand<ROOM>& stored, const Operand<PARTS>& operand) {
  each<PARTS>([&](int i) { store_relaxed(stored.parts[i] + lane_index(), operand.parts[i]); });
}

// One step of a tile, 128 rows by 16 columns, as right operands. Each strip's part is four 8x8 core matrices of fp16,
// which is the layout that wgmma reads.
template <int PARTS>
struct Slab {
  u32 words[PARTS][TILE_STEPS][4][32];

  DEVICE void publish(int strip, const Operand<PARTS>& right) {
    each<PARTS>([&](int i) {
      u32* word = words[i][strip][0] + lane_index();
      const uint4& part = right.parts[i];
      store_relaxed(word, part.x), store_relaxed(word + 32, part.y);
      store_relaxed(word + 64, part.z), store_relaxed(word + 96, part.w);
    });
  }

  // To shared memory.
  DEVICE void store(int strip, const Operand<PARTS>& right) {
    each<PARTS>([&](int i) {
      u32* word = words[i][strip][0] + lane_index();
      word[0] = right.parts[i].x, word[32] = right.parts[i].y, word[64] = right.parts[i].z, word[96] = right.parts[i].w;
    });
  }

  DEVICE Operand<PARTS> peek(int strip) const {
    Operand<PARTS> right;
    each<PARTS>([&](int i) {
      const u32* word = words[i][strip][0] + lane_index();
      right.parts[i] = {load_relaxed(word), load_relaxed(word + 32), load_relaxed(word + 64), load_relaxed(word + 96)};
    });
    return right;
  }

  // From shared memory, as a right operand or, for parts in fp16, a LEFT one.
  template <bool LEFT = false>
  DEVICE Operand<PARTS> load(int strip) const {
    const int lane = lane_index(), matrix = LEFT ? lane / 16 + lane / 8 % 2 * 2 : lane / 8;
    Operand<PARTS> operand;
    each<PARTS>([&](int i) { operand.parts[i] = load_matrices(&words[i][strip][matrix][lane % 8 * 4]); });
    return operand;
  }
};
""",
    "tile/piece.cuh": r"""// A piece is 16 bytes of adjacent entries: the most that a lane moves in one instruction.
#pragma once
#include "warps.cuh"

template <class Real>
constexpr int PIECE = 16 / sizeof(Real);  // entries

template <class Real>
using Piece = Either<sizeof(Real) == 4, float4, double2>;

template <class Real>
DEVICE Piece<Real>& piece_at(Real* where) {
  return *reinterpret_cast<Piece<Real>*>(where);
}

template <class Real>
DEVICE const Piece<Real>& piece_at(const Real* where) {
  return *reinterpret_cast<const Piece<Real>*>(where);
}

// The piece whose entries are `entry(0)`, `entry(1)` and so on.
template <class Real, class Entry>
DEVICE Piece<Real> piece_of(Entry entry) {
  if constexpr (PIECE<Real> == 4)
    return {entry(0), entry(1), entry(2), entry(3)};
  else
    return {entry(0), entry(1)};
}

DEVICE float entry_of(const float4& piece, int i) {
  return i == 0 ? piece.x : i == 1 ? piece.y : i == 2 ? piece.z : piece.w;
}
DEVICE double entry_of(const double2& piece, int i) { return i == 0 ? piece.x : piece.y; }

// From memory into adjacent registers.
template <class Real>
DEVICE void load_piece(Real* to, const Real* from) {
  const Piece<Real> piece = piece_at(from);
  each<PIECE<Real>>([&](int i) { to[i] = entry_of(piece, i); });
}
""",
    "tile/pivots.cuh": r"""// The pivot chain: elimination of N columns by LANES lanes that hold a row each.
//
// Rows past N are solved against the factor like any row below it. Entries above the diagonal may hold anything, and so
// may trailing rows: neither reaches an earlier row.
#pragma once
#include "ptx/arithmetic.cuh"
#include "tile/piece.cuh"

// One step of third order, without the library's branch.
template <bool DENORMALS>
DEVICE double inverse_root(double x) {
  const bool tiny = DENORMALS && x < 0x1p-1000;
  if (tiny) x *= 0x1p128;
  const double rough = rough_inverse_root(x), error = fma(-x * rough, rough, 1.0);
  const double inverse = fma(rough * error, fma(error, 0.375, 0.5), rough);
  return tiny ? inverse * 0x1p64 : inverse;
}

// Divides by the root of a pivot. The quick way is one multiplication by the approximate inverse root, and is a few
// ulps out. The EXACT way takes five more operations and rounds as sqrt and division do. It matters where a pivot
// cancels to nothing: the quick way can leave a positive remainder there, and so pass a singular matrix.
template <class Real, bool EXACT, bool DENORMALS>
struct Divider {
  Real inverse, root;

  DEVICE explicit Divider(Real pivot) : inverse(inverse_root<DENORMALS>(pivot)), root(pivot * inverse) {
    root = fma(fma(-root, root, pivot), inverse * Real(0.5), root);
  }

  DEVICE Real operator()(Real entry) const {
    const Real quotient = entry * inverse;
    return EXACT ? fma(fma(-quotient, root, entry), inverse, quotient) : quotient;
  }
};

// A number that orders positive pivots by size, and puts zero, negative numbers and NaN last.
DEVICE u32 rank_of(float pivot) { return __float_as_uint(pivot) - 1; }
DEVICE u32 rank_of(double pivot) { return u32(__double2hiint(pivot)) - 1; }

// The leading 2x2 entries, which every lane needs before a shuffle could bring them.
template <class Real>
struct Corner {
  Real pivot, below, next_diagonal;
};

// `a` is this lane's row, and `diagonal` repeats its diagonal entry. Column j of the result also lands at `columns[j *
// STRIDE + row]`. Returns the rank of the least pivot.
//
// Each lane computes the next pivot for itself, from entries fetched ahead. That leaves only multiply, FMA and inverse
// root on the recurrence; the column's trip through shared memory runs beside it. One row AHEAD takes the fewest
// instructions. With two, no shuffle is on the recurrence either.
template <int LANES, int STRIDE, int AHEAD, bool EXACT, bool DENORMALS, class Real, int N>
DEVICE u32 eliminate(Real (&a)[N], Real diagonal, const Corner<Real>& corner, Real* columns) {
  using Divide = Divider<Real, EXACT, DENORMALS>;
  const auto of_row = [](int row, Real entry) { return row < N ? __shfl_sync(ALL_LANES, entry, row, LANES) : 0; };
  Divide divided(corner.pivot);
  Real below = corner.below, next_diagonal = corner.next_diagonal;
  u32 least = ~0u;  // the first pivot owes nothing to this elimination
#pragma unroll
  for (int j = 0; j < N; ++j) {
    Real column[N];
    if (AHEAD == 1 && j > 0) below = of_row(j + 1, a[j]), next_diagonal = of_row(j + 1, diagonal);
    const Real first = divided(below), pivot = fma(-first, first, next_diagonal);
    Real second = 0;
    if (AHEAD == 2 && j + 2 < N) {
      second = divided(of_row(j + 2, a[j]));
      below = fma(-second, first, of_row(j + 2, a[j + 1])),
      next_diagonal = fma(-second, second, of_row(j + 2, diagonal));
    }
    a[j] = divided(a[j]);
    columns[j * STRIDE + threadIdx.x % LANES] = a[j];
    __syncwarp();
    diagonal = fma(-a[j], a[j], diagonal);
    if (j + 1 < N) divided = Divide(pivot), least = min(least, rank_of(pivot));
    // With bounds that depend on j, the compiler for Blackwell leaves these loops rolled and the arrays in memory.
#pragma unroll
    for (int k = 0; k < N; k += PIECE<Real>)
      if (k + PIECE<Real> > j + 1 + AHEAD) load_piece(column + k, columns + j * STRIDE + k);
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (k > j) a[k] = fma(-a[j], k == j + 1 ? first : k == j + AHEAD ? second : column[k], a[k]);
  }
  return least;
}
""",
    "tile/sound.cuh": r"""// A failed pivot is never clamped, so the factor's diagonal shows it.
#pragma once
#include "ptx/base.cuh"

template <class Real>
DEVICE bool is_sound(Real root) {
  return root > 0 && root * 0 == 0;  // infinity times zero is NaN
}
""",
    "tile/strip.cuh": r"""// A strip is one warp's 16 rows of a tile. This moves it between global memory and fragments.
//
// In registers a strip is scaled: row and column i are multiplied by a power of two that the numerics derive from
// A[i][i], which is exact. Entries above the diagonal or past the matrix's end may hold anything: they reach no other
// entry, and are never stored.
#pragma once
#include "ptx/memory.cuh"
#include "tile/layouts.cuh"

DEVICE float reciprocal_of_power(float power_of_two) {
  return __uint_as_float(0x7f000000 - __float_as_uint(power_of_two));
}

DEVICE double reciprocal_of_power(double power_of_two) {
  return __hiloint2double(0x7fe00000 - __double2hiint(power_of_two), 0);
}

template <class Real, bool BY_PIECE, bool COLUMNS_IN = false, bool COLUMNS_OUT = false>
struct Strip {
  using Entries = Fragment<Real>;
  using In = Either<COLUMNS_IN, ByColumns<Real, BY_PIECE>, ByRows<Real, BY_PIECE>>;
  using Out = Either<COLUMNS_OUT, ByColumns<Real, BY_PIECE>, ByRows<Real, BY_PIECE>>;

  // Shared memory for sorting, one for each warp.
  struct Sorter {
    alignas(16) Real cell[BY_PIECE ? PIECE<Real> : 256];
  };

  Real* output;  // this lane's first entry of the first fragment
  int n;
  int rows, columns;   // from there to the matrix's edges
  int rows_in, lower;  // from its first entry of the input, to the last row and to the diagonal, inclusive
  Real unscale[2];     // for this lane's two rows
  Sorter* sorters;

  Strip() = default;

  // The strip from (top, left) on, to be stored at `corner` in a matrix of order n.
  DEVICE Strip(Real* corner, int n, int top, int left, Sorter* sorters) : n(n), sorters(sorters) {
    output = corner + place_of<COLUMNS_OUT>(Out::row(), Out::column(), n);
    rows = n - (top + Out::row()), columns = n - (left + Out::column());
    rows_in = n - (top + In::row()), lower = top + In::row() + (COLUMNS_IN ? In::WIDTH : 1) - (left + In::column());
  }

  // Fragment q. `corner` is the strip's first entry in a matrix.
  DEVICE void load(Entries& fragment, int q, const Real* corner) const {
    corner += place_of<COLUMNS_IN>(In::row(), In::column(), n);
#pragma unroll
    for (int i = 0; i < In::MOVES; ++i) {
      const Real* from = step_from<In>(corner, q, i);
      const bool inside = In::down(i) < rows_in && 16 * q + In::across(i) < lower + In::down(i);
      if constexpr (In::WIDTH > 1) {
        const Piece<Real> piece = inside ? load_once(&piece_at(from)) : Piece<Real>{};
        each<In::WIDTH>([&](int k) { In::moved(fragment, i, k) = entry_of(piece, k); });
      } else {
        In::moved(fragment, i, 0) = inside ? __ldcs(from) : Real(0);
      }
    }
  }

  template <int COUNT>
  DEVICE void load(Entries (&fragments)[COUNT], const Real* corner) const {
    each<COUNT>([&](int q) { load(fragments[q], q, corner); });
  }

  // For fragments that come in their working form.
  DEVICE void take_scales(const Real* row_scales) {
    each<2>([&](int half) { unscale[half] = reciprocal_of_power(row_scales[Entries::row(half)]); });
  }

  // Brings loaded fragments into their working form. With `scaled`, an update has already applied the scales, and
  // `column_scales` must be ones. Left as loaded, the entries would change registers for every mma.sync.
  template <int COUNT>
  DEVICE void scale(Entries (&fragments)[COUNT], const Real* row_scales, const Real* column_scales,
                    bool scaled = false) {
    const Real of_row[2] = {scaled ? 1 : row_scales[Entries::row(0)], scaled ? 1 : row_scales[Entries::row(1)]};
    take_scales(row_scales);
    each<COUNT>([&](int q) { fragments[q] = In::sorted(fragments[q], own_cell()); });
    each<COUNT>([&](int q) { fragments[q] = times(fragments[q], of_row, column_scales + 16 * q); });
  }

  // The same for one fragment in two moves, between which a caller can read its entries.
  DEVICE Entries sorted(const Entries& loaded) const { return In::sorted(loaded, own_cell()); }

  DEVICE Entries scaled(const Entries& sorted, const Real* row_scales, const Real* column_scales) {
    take_scales(row_scales);
    return times(sorted, {row_scales[Entries::row(0)], row_scales[Entries::row(1)]}, column_scales);
  }

  // Leaves it in its working form's scale.
  DEVICE void store_scaled(int q, const Entries& fragment) const {
    write(q, Out::unsorted(fragment, own_cell()), false);
  }

  DEVICE void store_zero(int q) const { write(q, Entries{}, false); }

  DEVICE void store_zeros(int first, int end) const {
#pragma unroll 1
    for (int q = first; q < end; ++q) store_zero(q);
  }

  // Writes fragment q of the factor. One that lies `left` of the diagonal cannot reach past the last column.
  DEVICE void store(int q, Entries fragment, bool left) const {
    each<8>([&](int i) { fragment.at(i / 4, i % 4) *= unscale[i / 4]; });
    write(q, Out::unsorted(fragment, own_cell()), left);
  }

 private:
  static DEVICE Entries times(Entries fragment, const Real (&of_row)[2], const Real* column_scales) {
    Real of_column[4];
#pragma unroll
    for (int c = 0; c < 4; c += PIECE<Real>) load_piece(of_column + c, column_scales + Entries::column(c));
    each<8>([&](int i) {
      Real& entry = fragment.at(i / 4, i % 4);
      entry = entry * of_row[i / 4] * of_column[i % 4];
    });
    return fragment;
  }

  DEVICE Real* own_cell() const { return BY_PIECE ? nullptr : sorters[threadIdx.x / 32].cell; }

  template <class Way, class Pointer>
  DEVICE Pointer step_from(Pointer first, int q, int i) const {
    const int column = 16 * q + Way::across(i);
    return Way::COLUMNS ? first + Way::down(i) + column * n : first + column + Way::down(i) * n;
  }

  DEVICE void write(int q, Entries fragment, bool left) const {
#pragma unroll
    for (int i = 0; i < Out::MOVES; ++i) {
      const bool inside = Out::down(i) < rows && (left || 16 * q + Out::across(i) < columns);
      Real* to = step_from<Out>(output, q, i);
      if constexpr (Out::WIDTH > 1)
        store_once_if(inside, to, piece_of<Real>([&](int k) { return Out::moved(fragment, i, k); }));
      else
        store_if(inside, to, Out::moved(fragment, i, 0));
    }
  }
};
""",
    "tile/trailing.cuh": r"""// The square that trails a diagonal tile, in a block whose other warps solve the strips beneath that tile.
#pragma once
#include "debug.cuh"
#include "tile/diagonal.cuh"

// Those strips' solved fragments, for STEPS steps.
template <class Numerics, int STEPS>
struct SolvedStrips {
  using Rounded = typename Numerics::Rounded;

  Stored<Numerics> fragments[STEPS][STEPS];  // by step and strip, as right operands
  PhaseBarrier solved[STEPS];

  // Every warp of the block sets up a share. A barrier of the block must follow.
  DEVICE void init(int warp, int strips) {
    if (lane_index() == 0 && warp < STEPS) solved[warp].init(32 * strips);
  }

  DEVICE void share(int p, int strip, const Rounded& left) {
    store(fragments[p][strip], Numerics::negated(left));
    solved[p].arrive();  // by every lane, which is the order that racecheck can follow
  }

  // Brings a strip of the square up to date, step by step as they come.
  template <class Entries>
  DEVICE void subtract_from(Entries (&square)[STEPS], int strip) {
#pragma unroll 1
    for (int p = 0; p < STEPS; ++p) {
      dawdle();
      solved[p].wait(0);
      const Rounded left = Numerics::negated(load<Rounded>(fragments[p][strip]));
#pragma unroll
      for (int q = 0; q < STEPS; ++q) {
        if (q % 2 == 0 && q > strip) break;
        square[q] = Numerics::updated(square[q], left, load<Rounded>(fragments[p][q]));
      }
    }
  }
};
""",
    "warps.cuh": r"""// Lanes, warps, and the barriers by which the warps of a block meet.
#pragma once
#include "ptx/base.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;

// Every named barrier of the library, so that no two uses share a number.
enum NamedBarrier { WHOLE_BLOCK, TASK_STARTED, PIVOTS_READY, PANEL_READY, EXPRESS_READY, SUMS_TRADED };

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is uniform, so branches on it need no reconvergence.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0); }

// An unrolled loop from 0 to COUNT - 1.
template <int COUNT, class Visit>
DEVICE void each(Visit visit) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) visit(i);
}

template <bool FIRST, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

// std::conditional_t, which NVRTC lacks.
template <bool FIRST, class First, class Second>
using Either = typename Choice<FIRST, First, Second>::Type;
""",
}


# ======================================================================================================================
# fastchol.runtime.settings
#
# The `FASTCHOL_*` variables. Nothing else reads the environment.
# ======================================================================================================================

@dataclass(frozen=True)
class Settings:
    """What the environment asks for. A variable that is empty counts as not set."""

    precision: str | None  # FASTCHOL_PRECISION: the leaderboard entry's, and the tuner's
    engine: str | None  # FASTCHOL_ENGINE: use no other
    routes: Path | None  # FASTCHOL_ROUTES: a table that goes before the shipped ones
    portable: bool  # FASTCHOL_PORTABLE=1: keep a Hopper card to the routes that other cards take
    cache_directory: Path | None  # FASTCHOL_CACHE_DIR, or one in the user's cache folder; None without a home
    keep_directory: Path | None  # FASTCHOL_KEEP_DIR: compile with line info, and leave cubins and SASS here


def _path_from(text: str | None) -> Path | None:
    """None also where `~` stands for a home that does not exist."""
    try:
        return Path(text).expanduser() if text else None
    except RuntimeError:
        return None


def read_settings() -> Settings:
    """The variables as they are now. They are read when a plan is made or a kernel built, never in a warm call."""
    get = os.environ.get
    routes = get("FASTCHOL_ROUTES")
    return Settings(
        precision=get("FASTCHOL_PRECISION") or None,
        engine=get("FASTCHOL_ENGINE", "").strip().lower() or None,
        routes=(_path_from(routes) or Path(routes)) if routes else None,
        portable=get("FASTCHOL_PORTABLE") == "1",
        cache_directory=_path_from(get("FASTCHOL_CACHE_DIR") or f"{get('XDG_CACHE_HOME') or '~/.cache'}/fastchol"),
        keep_directory=_path_from(get("FASTCHOL_KEEP_DIR")),
    )


# ======================================================================================================================
# fastchol.runtime.compiler
#
# The on-disk cache of every engine's cubins, and NVRTC behind it. Needs no GPU.
# ======================================================================================================================

class BuildError(RuntimeError):
    """A kernel could not be compiled. The message names the cause."""


def installed_versions(*packages: str) -> str | None:
    """Their releases, without importing them. None if the first, the compiler itself, is not installed."""
    found = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return repr(found) if packages[0] in found else None


def can_write_in(folder: Path) -> bool:
    """Makes the folder and tries, since permissions do not tell on every file system."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def cached_build(recipe: object, build: Callable[[], bytes], compiler: object = None) -> bytes:
    """What `build` returns, kept on disk under the hashes of `repr(recipe)` and of the `compiler`'s version.

    Where the compiler is absent, its version is None, and the work of any version will do: so a cache can be carried to
    a machine that lacks it.

    An entry is its payload's SHA-256, then the payload. It is renamed into place, so readers never see half of one. A
    damaged entry is rebuilt, and a folder that cannot be written only costs the time to build again.
    """
    if (folder := read_settings().cache_directory) is None:
        return build()
    path = folder / f"{_digest_of(recipe)}-{_digest_of(compiler)}.bin"
    with contextlib.suppress(OSError):
        for entry in sorted(folder.glob(f"{_digest_of(recipe)}-*.bin")) if compiler is None else [path]:
            stored = entry.read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                return stored[32:]
    payload = build()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch) / path.name
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(path)
    return payload


def cached_cubin(
    entry: str,
    recipe: object,
    compiler: object,
    build: Callable[[bool], bytes],
    sources: Mapping[str, str] | None = None,
) -> bytes:
    """`cached_build` for a kernel. `build` is told whether to add line info.

    With `FASTCHOL_KEEP_DIR` it does, and the cubin, its SASS and the sources are left in a folder there.
    """
    keep = read_settings().keep_directory
    cubin = cached_build((recipe, bool(keep)), lambda: build(bool(keep)), compiler)
    if keep:
        folder = keep / f"{entry[:64]}-{_digest_of((recipe, compiler))[:8]}"
        for name, text in (sources or {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "kernel.cubin").write_bytes(cubin)
        _disassemble(folder / "kernel.cubin")
    return cubin


def _disassemble(cubin: Path) -> None:
    """With the CUDA toolkit's `nvdisasm`, or the one that comes with Triton."""
    triton = importlib.util.find_spec("triton")
    beside_triton = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else ""
    if not (tool := shutil.which("nvdisasm") or shutil.which("nvdisasm", path=beside_triton)):
        warnings.warn(f"{cubin} is kept without its SASS: nvdisasm is not on the PATH", stacklevel=2)
        return
    with cubin.with_suffix(".sass").open("wb") as listing:
        subprocess.run([tool, "--print-code", "--print-line-info", cubin], stdout=listing, check=True)


def nvrtc_version() -> tuple[int, int] | None:
    """None if NVRTC cannot be loaded."""
    try:
        return _load_nvrtc()[1]
    except BuildError:
        return None


def _load_nvrtc() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        packages = "nvidia-cuda-nvrtc for CUDA 13, nvidia-cuda-nvrtc-cu12 for 12"
        raise BuildError(f"the CUDA engine needs cuda-bindings and NVRTC of one CUDA ({packages}): {error}") from error
    return nvrtc, (major, minor)


def nearest_target(architecture: str, known: Collection[int]) -> str:
    """The architecture itself if the compiler knows its number, such as 103, or else the newest whose cubins run on it.

    A cubin runs on the later cards of its major version, unless it has card-specific instructions or is for a Jetson.
    """
    number = int(architecture.removeprefix("sm_").removesuffix("a"))
    if number in known:
        return architecture
    if earlier := [
        each for each in known if each // 10 == number // 10 and each < number and each not in (87, 88, 101)
    ]:
        return f"sm_{max(earlier)}"
    listed = ", ".join(f"{each // 10}.{each % 10}" for each in sorted(known) if each >= 80)
    raise BuildError(
        f"this NVRTC cannot compile for compute capability {number // 10}.{number % 10}. With it, fastchol works on "
        f"{listed}; a newer card needs a newer NVRTC (nvidia-cuda-nvrtc) and the torch that goes with it"
    )


@dataclass(frozen=True)
class CudaKernel:
    """One specialisation of a CUDA source file."""

    entry: str
    file: str
    defines: tuple[tuple[str, int], ...]
    sources: Mapping[str, str] = field(compare=False, repr=False)  # the file and all that it includes

    def build(self, architecture: str) -> bytes:
        """The cubin, from the cache if it is there."""

        def compile_cubin(line_info: bool) -> bytes:
            return self.compile_with_log(architecture, *["--generate-line-info"] * line_info)[0]

        recipe = (self, architecture, sorted(self.sources.items()))
        return cached_cubin(self.entry, recipe, nvrtc_version(), compile_cubin, self.sources)

    def compile_with_log(self, architecture: str, *extra_options: str) -> tuple[bytes, str]:
        """The cubin and the compiler's messages, without the cache."""
        nvrtc, _ = _load_nvrtc()
        names = [name.encode() for name in self.sources if name != self.file]
        texts = [text.encode() for name, text in self.sources.items() if name != self.file]
        defines = (f"-D{name}={value}" for name, value in self.defines)
        target = nearest_target(architecture, nvrtc.nvrtcGetSupportedArchs()[1])
        options = [o.encode() for o in (f"--gpu-architecture={target}", "--std=c++17", *defines, *extra_options)]
        source = self.sources[self.file].encode()
        status, program = nvrtc.nvrtcCreateProgram(source, self.file.encode(), len(names), texts, names)
        if status:
            raise BuildError(f"NVRTC refused {self.file}: {status.name}")
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            raw_log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, raw_log)
            log = raw_log.decode(errors="replace").rstrip("\0")
            if status:
                raise BuildError(f"{self.file} {dict(self.defines)} for {architecture}: {status.name}\n{log}")
            cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
            return cubin, log
        finally:
            nvrtc.nvrtcDestroyProgram(program)


# ======================================================================================================================
# fastchol.engines.cuda.kernels
#
# How a plan names a kernel of the CUDA engine.
# ======================================================================================================================

@functools.cache
def _sources_of(file: str) -> dict[str, str]:
    return with_includes(file, CUDA_SOURCES)


def cuda_kernel(entry: str, file: str, **defines: int) -> CudaKernel:
    """The function `entry` of the source `file`, compiled with these macros."""
    return CudaKernel(entry, file, tuple((name, int(value)) for name, value in defines.items()), _sources_of(file))


# ======================================================================================================================
# fastchol.engines.cuda.cholesky.block
#
# The plan of block.cu, for n <= 128. Sizes here mirror the kernel's structs, which assert that they fit.
# ======================================================================================================================

# By the number of strips, the most blocks on a multiprocessor that leave no spills. With four, a few words buy a sixth.
_RESIDENT = {"float32": (16, 10, 6, 6, 3, 2, 2, 2), "float64": (12, 6, 4, 2, 1, 1, 1, 1)}


@dataclass(frozen=True)
class BlockConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "block"


def strip_bytes(problem: Problem) -> int:
    """Shared memory for each strip: an Elimination, a slot of the panel and a Sorter."""
    fragment = 256 * problem.entry_bytes
    return 2 * fragment + 1024 + fragment + (16 if problem.rows_aligned else fragment)


def block_plan(problem: Problem, card: Card) -> Plan:
    """One block a matrix, one warp for every 16 rows."""
    flags, warps = FactorFlags.of(problem), -(-problem.n // 16)
    # With a multiprocessor for each matrix, a smaller kernel would gain nothing for the time that it takes to compile.
    few = problem.batch <= card.multiprocessors
    strips = 8 if few else warps
    shared = strips * (strip_bytes(problem) + 16 * problem.entry_bytes)
    gathered = strips * (256 * problem.entry_bytes * strips + 16)
    gather = (
        not (problem.rows_aligned or flags.writes_columns) and strips > 3 and shared + gathered <= card.shared_bytes
    )
    shared += gather * gathered
    resident = _RESIDENT[problem.dtype][strips - 1]
    kernel = cuda_kernel(
        "cholesky_block",
        "cholesky/block.cu",
        DOUBLE=problem.dtype == "float64",
        STRIPS=strips,
        OR_FEWER=few,
        RESIDENT=min(resident, 4) if card.is_like_b200 and strips == 4 else resident,  # a fifth would spill there
        GATHER=gather,
        SHARED_BYTES=shared,
        ALIGNED=problem.rows_aligned,
        **flags.defines(),
    )
    arguments = {**flags.arguments(), "n": problem.n, "multiprocessors": card.multiprocessors}
    launch = Launch(kernel, problem.batch, 32 * warps, shared, arguments)
    return Plan("block", (launch,), *flags.layouts(problem))


# ======================================================================================================================
# fastchol.engines.cuda.cholesky.dataflow
#
# The plan of dataflow.cu, and its defaults. Sizes here mirror the kernel's structs, which assert that they fit.
# ======================================================================================================================

# Fast precision's residual can reach 2^-11 and somewhat more, and the leaderboard's tolerance grows with n.
FAST_FROM = 512
TALL_ARCHITECTURES = ("sm_90a", "sm_100a", "sm_103a")  # elsewhere a worker cannot take the helpers' registers
TILE = 128
STAMP_WORDS = 14
_PART_BYTES = 4096  # of a slab
_RING_BYTES = 120 << 10  # a longer ring would shrink L1, which holds the input loads that are in flight
_SLAB_RING_BYTES = 96 << 10  # with tensor memory, the ring is one of slabs and another of six steps of a diagonal tile
_SOLVE_RING_BYTES = 6 * 9 * 1024 + 512
_FOUR_PRODUCTS_BELOW = 384
_EXPRESS_BYTES = 36 * 1024
_SECOND_PASS_AT = 1024  # in shared memory
_RESIDENT_N, _RESIDENT_BYTES = 512, 182 * 1024
DIAGONAL_SLOTS = 44
_MOST_TILES_DISCARDED = 6  # in a row. Larger matrices gain nothing, and the last group would only end later.
# In the time of one tile product: a tile's load and solve, and what a block does while the chain passes one tile.
# Tall tasks hold the chain up more than single ones do, so they give way to hurried ones sooner.
_PRODUCTS_IN_A_SOLVE, _PRODUCTS_IN_A_STEP = 9, 5.5
_PRODUCTS_IN_A_TALL_STEP = (6, 7.5)  # by mma.sync or abreast, and by the quicker products
_ZERO_BYTES_IN_A_STEP = 190e3  # what an idle block writes while the chain passes one tile
_WRITERS_SHARE = 0.25  # of the blocks. More would fill the queues of memory, where the chain waits too.
_FIRST_PASS, _SECOND_PASS, _BOTH_PASSES = 1, 2, 3
_LEAST_STAGES, _LEAST_STAGES_FOR_EXPRESS = 2, 3


@dataclass(frozen=True, kw_only=True)
class DataflowConfiguration(Configuration):
    """What a rule may choose of the dataflow kernel."""

    family = "dataflow"
    fast: bool = False  # one guarded fp16 product, then a redo of the flagged matrices
    group: Annotated[int, range(1, 1 << 31)] = 1 << 30  # matrices whose tiles take turns
    band: Annotated[int, range(1, 2049)] = 1  # columns of tiles that go down the matrix together
    tall: bool = False  # in fast precision, tasks of two tiles, which share the column's operands
    abreast: bool = False  # with `tall` and `wgmma`, in one launch with wider bands: the two lie side by side instead
    express: bool = False  # shorten the pivot chain, at some cost in throughput
    resident: bool = False  # in fast precision at n = 512, with none of the above: a block takes a whole matrix
    tensor_memory: bool = False  # Blackwell's tcgen05 products. They have never run, so no default takes them.


@dataclass(frozen=True)
class Dataflow(DataflowConfiguration):
    """A configuration applied to one problem and card: any n, but meant for n > 128."""

    problem: Problem
    card: Card
    planes: bool = True  # panels also write their operands in plain rows, for an update that cannot read the slabs
    # For the precision `loose`: fast panels write their plane in e4m3, and find their updated entries here in fp16.
    updated: Address | None = None
    stamps: bool = False  # append a timeline to the workspace
    debug: tuple[tuple[str, int], ...] = ()  # further defines: see debug.cuh

    @property
    def tiles(self) -> int:
        """Tiles in a row."""
        return -(-self.problem.n // TILE)

    @property
    def label(self) -> str:
        """How the name of its plan ends."""
        return "tcgen05/" * self.tensor_memory + ("fast" if self.fast else "full")

    @property
    def joins(self) -> bool:
        """Whether one launch has the fast pass and the redo. That is slow to compile, and pays only on short calls."""
        return self.fast and self.express and not (self.tall or self.tensor_memory)

    def operand_bytes(self, fast: bool) -> int:
        """The factor as operands. See operands.cuh."""
        size = self.problem.entry_bytes
        below = self.tiles * (self.tiles - 1) // 2 * TILE * TILE * (2 if fast else size)
        return self.problem.batch * (below + (self.tiles - 1) * DIAGONAL_SLOTS * 256 * size)

    def shared_memory(self, tall: bool = False, offset: int = 0) -> tuple[int, int]:
        """The length of the ring, and the bytes that a block needs with it."""
        problem = self.problem
        mailboxes = 3072 + 768 * problem.entry_bytes
        fixed_bytes = offset + 8 * strip_bytes(problem) + mailboxes + _EXPRESS_BYTES * self.express
        stage_bytes = _PART_BYTES * problem.entry_bytes // 2 * (2 + tall)
        fixed_bytes += _SOLVE_RING_BYTES * self.tensor_memory
        ring_bytes = _SLAB_RING_BYTES if self.tensor_memory else _RING_BYTES
        stages = min(ring_bytes, self.card.shared_bytes - fixed_bytes) // stage_bytes
        return stages, stages * stage_bytes + fixed_bytes

    @property
    def notes_at(self) -> int:
        """Where the notes on each row of tiles start in the workspace, after the redo list."""
        return -(-self.problem.batch // 256) * 1024

    @property
    def operands_at(self) -> int:
        """Where the operands start in the workspace, after the notes."""
        of_floats = 4 if self.problem.n < _FOUR_PRODUCTS_BELOW else 4 * TILE
        note_bytes = 16 * TILE if self.problem.dtype == "float64" else of_floats
        return self.notes_at + -(-self.problem.batch * self.tiles * note_bytes // 1024) * 1024

    @property
    def workspace_bytes(self) -> int:
        """Sized for full precision, which a fast plan may need for every matrix. A timeline comes after it."""
        return self.operands_at + self.operand_bytes(fast=False)

    @property
    def control_words(self) -> int:
        """A header, a redo mark for each matrix, and counters for each row of tiles in each pass."""
        return 36 + self.problem.batch * (4 * self.tiles * (1 + self.joins) + 1)

    def calm_from(self, first: int) -> int:
        """The column of tiles from which the blocks keep up with the chain, in a launch that starts at `first`."""
        quick = self.tensor_memory or (has_warpgroups(self.problem, self.card) and not self.abreast)
        products = _PRODUCTS_IN_A_TALL_STEP[quick] if self.tall else _PRODUCTS_IN_A_STEP
        column, room = self.tiles, products * self.card.multiprocessors / self.problem.batch
        while column > first and (self.tiles - column + 1) * (column - 1 - first + _PRODUCTS_IN_A_SOLVE) <= room:
            column -= 1
        return column

    def paired_until(self, first: int) -> int:
        """Tall tasks would hold up a calm chain. A matrix that is calm throughout has them only by a rule's choice."""
        return self.calm_from(first) if self.calm_from(0) else self.tiles

    def tickets(self, first: int, end: int, redo: bool = False) -> int:
        """One matrix's tickets, blank ones too, for columns `first` to `end`. See schedule.cuh."""
        pairs = self.tall and self.fast and not redo
        abreast, until = pairs and self.abreast, self.paired_until(first) if pairs else 0
        count, left = 0, first
        while left < end:
            width, rows = 1 if abreast and left >= until else min(self.band, end - left), self.tiles - left
            count += rows * width
            if abreast:
                count -= max(rows - width - 2, 0) * (width // 2)
            elif left < until:
                count -= max(rows - width - 1, 0) // 2 * width
            left += width
        return count

    def late_columns(self, writers: int) -> int:
        """How many columns of tiles can leave their zeros to so many blocks, as the last tasks wait for the chain."""
        batch, tiles = self.problem.batch, self.tiles
        steps = min(math.sqrt(2 * self.card.multiprocessors / batch), tiles - 1)  # from the last ticket to the end
        room = _ZERO_BYTES_IN_A_STEP * steps * writers / (batch * TILE * TILE * self.problem.entry_bytes)
        return sum(count <= room for count in accumulate(range(tiles - 1, 0, -1)))

    def launch(
        self,
        panel: tuple[int, int] | None = None,
        planes_at: int = 0,
        redo: bool = False,
        shifts: Address | None = None,
    ) -> Launch:
        """Factors everything, or the columns of tiles in `panel`, whose `planes` then go to `planes_at`.

        If it `joins`, a whole fast pass is followed by its redo.
        With `redo`, only the matrices on the redo list. `shifts` has a number for each matrix, to add to its diagonal.
        """
        problem, card, flags = self.problem, self.card, FactorFlags.of(self.problem)
        first, end = panel or (0, self.tiles)
        fast = self.fast and not redo
        tall, double = self.tall and fast, problem.dtype == "float64"
        joined = self.joins and fast and panel is None
        stages, shared = self.shared_memory(tall)
        second_stages, second_shared = self.shared_memory(offset=_SECOND_PASS_AT) if joined else (0, 0)
        resident = self.resident and fast and panel is None
        shared = max(shared, second_shared, resident * _RESIDENT_BYTES)
        kernel = cuda_kernel(
            "cholesky_dataflow",
            "cholesky/dataflow.cu",
            DOUBLE=double,
            FAST=fast,
            REDO=redo,
            JOINED=joined,
            SHIFTED=shifts is not None,
            EXPRESS=self.express,
            TALL=tall and not self.abreast,
            ABREAST=tall and self.abreast,
            RESIDENT=resident,
            PANELS=panel is not None,
            PLANES=panel is not None and self.planes,
            EIGHT_BITS=self.updated is not None and panel is not None,
            WARPGROUPS=has_warpgroups(problem, card),
            TENSOR_MEMORY=self.tensor_memory,
            STAGES=stages,
            SECOND_STAGES=second_stages,
            FOUR_PRODUCTS=problem.n < _FOUR_PRODUCTS_BELOW and not fast and not double,
            STAMPS=self.stamps and not redo,
            SHARED_BYTES=shared,
            ALIGNED=problem.rows_aligned,
            IN_PLACE=flags.in_place,
            **flags.defines(),
            **dict(self.debug),
        )
        tickets = self.tickets(first, end, redo)
        blocks = min(problem.batch * tickets, card.multiprocessors)
        writers = math.ceil(_WRITERS_SHARE * blocks)
        group = math.ceil(self.group * _full_group(self.tiles)) if redo and self.group < problem.batch else self.group
        arguments = {
            **flags.arguments(),
            "diagonals": Address(Buffer.INPUT, index=int(flags.in_place)),
            "operands": Address(Buffer.WORKSPACE, self.operands_at),
            "redo_list": Address(Buffer.WORKSPACE),
            "notes": Address(Buffer.WORKSPACE, self.notes_at),
            "control": Address(Buffer.CONTROL),
            "planes": Address(Buffer.WORKSPACE, planes_at),
            "updated": self.updated or Address(Buffer.WORKSPACE),
            "shifts": shifts or Address(Buffer.WORKSPACE),
            "stamps": Address(Buffer.WORKSPACE, self.workspace_bytes),
            "batch": problem.batch,
            "n": problem.n,
            "group": 1 if resident else min(problem.batch, group),
            "band": self.band,
            "calm": self.calm_from(first),
            "paired": self.paired_until(first),
            "late": self.late_columns(writers),
            "writers": writers,
            "discarded": max(problem.batch - group, 0) if self.tiles <= _MOST_TILES_DISCARDED else 0,
            "first": first,
            "end": end,
            "tickets": tickets,
            "second_tickets": self.tickets(first, end, redo=True),
            "passes": _BOTH_PASSES if joined else _FIRST_PASS,
        }
        return Launch(kernel, blocks, 384, shared, arguments)

    def redo_launches(self) -> tuple[Launch, ...]:
        """What must end a plan whose launches are not joined: in fast precision, the redo of flagged matrices."""
        return (self.launch(redo=True),) if self.fast else ()

    def plan(self) -> Plan:
        """The whole factorization in one launch."""
        problem, flags = self.problem, FactorFlags.of(self.problem)
        inputs, outputs = flags.layouts(problem)
        return Plan(
            f"dataflow/{self.label}",
            (self.launch(),) if self.joins else (self.launch(), *self.redo_launches()),
            (*inputs, Layout(problem.batch, (problem.n,), problem.dtype)) if flags.in_place else inputs,
            outputs,
            self.workspace_bytes
            + (8 * STAMP_WORDS * self.problem.batch * self.tickets(0, self.tiles) if self.stamps else 0),
            self.control_words,
        )


def with_redo_apart(plan: Plan) -> Plan:
    """The same work for a plan in fast precision, with the redo as a last launch of its own."""
    *others, last = plan.launches
    if last.arguments["passes"] != _BOTH_PASSES:
        return plan
    apart = (replace(last, arguments={**last.arguments, "passes": each}) for each in (_FIRST_PASS, _SECOND_PASS))
    return replace(plan, launches=(*others, *apart))


def has_warpgroups(problem: Problem, card: Card) -> bool:
    """Whether tiles are multiplied by `wgmma`."""
    return card.capability == (9, 0) and not problem.portable and problem.dtype == "float32"


def _allows_fast(problem: Problem) -> bool:
    plain = problem.dtype == "float32" and not any(FactorFlags.of(problem))
    return problem.precision == "fast" and plain and problem.n >= FAST_FROM


def _allows_resident(problem: Problem, card: Card) -> bool:
    fits = problem.n == _RESIDENT_N and card.shared_bytes >= _RESIDENT_BYTES
    return _allows_fast(problem) and fits and problem.rows_aligned


def _allows_abreast(problem: Problem, card: Card) -> bool:
    """On unaligned rows the code would outgrow the registers and the instruction cache."""
    return has_warpgroups(problem, card) and problem.rows_aligned


def dataflow_fits(problem: Problem, card: Card) -> bool:
    """Not so for float64 on the cards with least shared memory, which are also those with no quick float64 units."""
    return Dataflow(problem, card).shared_memory()[0] >= _LEAST_STAGES


def _full_group(tiles: int) -> float:
    """A group in full precision, whose operands are twice the size, over one in fast. Small matrices would wait."""
    return 0.7 if tiles >= 6 else 1


def _default_band(tiles: int, group: int, tall: bool) -> int:
    """Wider as the operands of a group outgrow L2. A single column at a time keeps the pivot chain shortest."""
    if not tall:
        return 1 if tiles < 64 else 2 if tiles < 96 else 3
    return 1 if group * tiles**2 < 72**2 else 2 if tiles < 48 else 3 if tiles < 88 else 4


def default_dataflow(problem: Problem, card: Card) -> DataflowConfiguration:
    """What suits both a single launch and panels."""
    batch, tiles = problem.batch, -(-problem.n // TILE)
    column = batch * tiles  # tiles that can be at work in one step of the pivot chain
    # Enough matrices at once to keep every block busy, and few enough for their operands to stay in L2.
    fast = _allows_fast(problem)
    split = problem.dtype == "float32" and not fast
    share = _full_group(tiles) if split else 1
    group = -(-batch // max(1, round(column / (2 * share * card.multiprocessors))))
    # Tall tasks make products cheaper, but slow down a launch that waits for its pivot chain.
    load = column * tiles / card.multiprocessors
    least_loads = (22, 20, 20, 17) if has_warpgroups(problem, card) else (20, 20, 20, 14)  # by batch
    busy = tiles >= 8 and load >= least_loads[min(batch, 4) - 1]
    tall = fast and busy and card.architecture in TALL_ARCHITECTURES
    # The chain's tasks take three blocks a matrix; with more matrices than that suits, throughput decides.
    express = 4 * batch <= card.multiprocessors and column <= 1.5 * card.multiprocessors
    express &= not split or batch < 4 or load < 14  # full precision's products decide sooner
    band = _default_band(tiles, group, tall)
    # Whole matrices come in waves, and the last must not be too empty.
    resident = _allows_resident(problem, card) and batch >= 4 * (-batch % card.multiprocessors)
    return DataflowConfiguration(fast=fast, group=group, band=band, tall=tall, express=express, resident=resident)


def default_launch(problem: Problem, card: Card) -> DataflowConfiguration:
    """The configuration that a rule without options gets."""
    default, tiles = default_dataflow(problem, card), -(-problem.n // TILE)
    if default.tall and tiles >= 16 and _allows_abreast(problem, card):
        return replace(default, abreast=True, band=2 if tiles < 44 and default.band == 1 else 4)
    # Where nearly every task has a block at once, the chain's first few should not wait for the first column.
    few = problem.batch * tiles * (tiles + 1) / 2 <= 1.25 * card.multiprocessors
    return replace(default, band=3) if few and default.fast else default


def dataflow_for(problem: Problem, card: Card, chosen: DataflowConfiguration) -> Dataflow:
    """A rule covers many problems, so what it chooses holds only where the problem and the card allow it."""
    fast = chosen.fast and _allows_fast(problem)
    tall = chosen.tall and fast and card.architecture in TALL_ARCHITECTURES
    tensor_memory = chosen.tensor_memory and card.is_like_b200 and problem.dtype == "float32"
    plain = chosen.family == "dataflow" and not (tall or tensor_memory or chosen.express) and chosen.band == 1
    if fast and chosen.resident and plain and _allows_resident(problem, card):
        return Dataflow(problem, card, fast=True, group=chosen.group, resident=True)
    # With tensor memory, tall panels and tall unaligned tiles spill badly, except in the builds with express.
    crowded = tensor_memory and tall and (chosen.family == "panels" or not problem.rows_aligned)
    fits = Dataflow(problem, card, express=True).shared_memory()[0] >= _LEAST_STAGES_FOR_EXPRESS
    express = (chosen.express or crowded) and fits
    dataflow = Dataflow(problem, card, fast=fast, group=chosen.group, band=chosen.band, tall=tall, express=express)
    abreast = chosen.abreast and tall and chosen.family == "dataflow" and chosen.band > 1
    return replace(dataflow, tensor_memory=tensor_memory, abreast=abreast and _allows_abreast(problem, card))


def dataflow_from(problem: Problem, card: Card, options: Options) -> Dataflow:
    """The same for the default configuration with these changes."""
    return dataflow_for(problem, card, default_launch(problem, card).changed_by(options))


# ======================================================================================================================
# fastchol.engines.cuda.cholesky.pair
#
# The plan of pair.cu, for 128 < n <= 256. Sizes here mirror the kernel's structs, which assert that they fit.
# ======================================================================================================================

_SHARED_BYTES = 194 * 1024


@dataclass(frozen=True)
class PairConfiguration(Configuration):
    """One build serves every n."""

    family = "pair"


def pair_fits(problem: Problem, card: Card) -> bool:
    """Whether the card has clusters, and a multiprocessor for each block."""
    roomy = card.capability >= (9, 0) and card.shared_bytes >= _SHARED_BYTES
    return problem.dtype == "float32" and 128 < problem.n <= 256 and roomy and 2 * problem.batch <= card.multiprocessors


def pair_plan(problem: Problem) -> Plan:
    """A cluster of two blocks a matrix."""
    flags = FactorFlags.of(problem)
    defines = {"SHARED_BYTES": _SHARED_BYTES, "ALIGNED": problem.rows_aligned, **flags.defines()}
    kernel = cuda_kernel("cholesky_pair", "cholesky/pair.cu", **defines)
    launch = Launch(kernel, 2 * problem.batch, 512, _SHARED_BYTES, {**flags.arguments(), "n": problem.n})
    return Plan("pair", (launch,), *flags.layouts(problem))


# ======================================================================================================================
# fastchol.engines.cuda.cholesky.registers
#
# The plan of registers.cu, for n <= 32: one lane a row.
# ======================================================================================================================

@dataclass(frozen=True)
class RegistersConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "registers"


def registers_plan(problem: Problem, card: Card) -> Plan:
    """One launch, in which a warp factors one or two matrices."""
    batch, n, warps, double = problem.batch, problem.n, 4, problem.dtype == "float64"
    flags, size = FactorFlags.of(problem), 16 if n <= 16 else 32
    matrices = warps * 32 // size
    shared = matrices * size * ((size + 1) * problem.entry_bytes + 16)
    kernel = cuda_kernel(
        "cholesky_registers",
        "cholesky/registers.cu",
        DOUBLE=double,
        SIZE=size,
        WARPS=warps,
        RESIDENT=4 if size == 16 and not double else 0,  # 0 leaves it to the assembler, whose choice spills at 16
        SHARED_BYTES=shared,
        ALIGNED=problem.rows_aligned,
        **flags.defines(),
    )
    if n == 32 and not double and card.capability == (9, 0):
        shared = card.shared_bytes // 6 - 1024  # six blocks at a time stagger loads and stores best
    arguments = {**flags.arguments(), "batch": batch, "n": n}
    launch = Launch(kernel, -(-batch // matrices), 32 * warps, shared, arguments)
    return Plan("registers", (launch,), *flags.layouts(problem))


# ======================================================================================================================
# fastchol.engines.cuda.cholesky.threads
#
# The plan of threads.cu, for n <= 8: one thread a matrix.
# ======================================================================================================================

@dataclass(frozen=True)
class ThreadsConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "threads"


def threads_plan(problem: Problem) -> Plan:
    """One launch, in which each lane has at least 64 bytes in flight."""
    flags, matrix_bytes = FactorFlags.of(problem), problem.n**2 * problem.entry_bytes
    turns, warps = -(-64 // matrix_bytes), 4 if matrix_bytes <= 128 else 2
    matrices = 32 * warps * turns
    shared = matrices * (matrix_bytes + 16 * (matrix_bytes % 32 == 0))
    kernel = cuda_kernel(
        "cholesky_threads",
        "cholesky/threads.cu",
        DOUBLE=problem.dtype == "float64",
        SIZE=problem.n,
        TURNS=turns,
        WARPS=warps,
        SHARED_BYTES=shared,
        ALIGNED=problem.aligned,
        **flags.defines(),
    )
    arguments = {**flags.arguments(), "batch": problem.batch}
    launch = Launch(kernel, -(-problem.batch // matrices), 32 * warps, shared, arguments)
    return Plan("threads", (launch,), *flags.layouts(problem))


# ======================================================================================================================
# fastchol.engines.panels
#
# The large-matrix route: the dataflow kernel factors a panel at a time, and one deep product updates the next.
# ======================================================================================================================

# Tensor cores truncate each sum towards zero. The operands make up for one such sum (see halves.cuh), and this factor
# for the three others in a depth of 64. A sum whose last three bits are zero is taken to be exact, and is left so.
TRUNCATION = 1 + 2.0**-23


@dataclass(frozen=True, kw_only=True)
class PanelsConfiguration(DataflowConfiguration):
    """The dataflow kernel's choices, and how the matrix is cut into panels."""

    family = "panels"
    width: Annotated[int, range(TILE, (1 << 18) + 1, TILE)] = 2048
    fitted: bool = False  # uneven panels of at most that width, chosen to fill the card


@dataclass(frozen=True)
class Update:
    """For each matrix, and `first <= c < end`, `c <= r < n`:

        output[r, c] = input[r, c] * s[r] * s[c] - sum(P[r, k] * P[c, k] for k < first)

    `s[i]` is the float whose biased exponent is `205 - (e + 1) // 2`, with `e` that of `input[i, i]` (see halves.cuh).
    P is the scaled factor in fp16, at `operands`, shaped `(batch, parts, padded, padded)`, with each 64 columns in any
    order. Only its rows from `first` on hold data. With two parts it is their sum: the product of the two low parts is
    then left out, and the sum over each 64 columns takes the factor `TRUNCATION`. The update may write anything above
    the diagonal in its columns, from row `first` on.

    Without `planes`, P is the dataflow kernel's own operands instead, and the update writes the zeros that mirror its
    tiles below the diagonal.
    """

    batch: int
    n: int
    first: int  # a multiple of 128
    end: int  # a multiple of 128, or n
    padded: int  # n rounded up to a multiple of 128
    parts: int
    operands: Address
    aligned: bool  # rows of the input start on 16 bytes


def panels_plan(name: str, dataflow: Dataflow, width: int | Sequence[int], update: Callable[[Update], Launch]) -> Plan:
    """Panels of `width` columns, or of each width in turn: multiples of 128. The last panel ends with the matrix."""
    problem, tiles = dataflow.problem, dataflow.tiles
    starts = range(0, problem.n, width) if isinstance(width, int) else accumulate(width[:-1], initial=0)
    padded, parts = TILE * tiles, 1 if dataflow.fast else 2
    # A redo starts afresh, so its larger operands may overwrite these.
    operands = Address(Buffer.WORKSPACE, dataflow.operands_at + dataflow.planes * dataflow.operand_bytes(dataflow.fast))
    plane_bytes = dataflow.planes * problem.batch * parts * padded * padded * 2
    aligned = problem.rows_aligned
    launches: list[Launch] = []
    for first, end in pairwise((*(start // TILE for start in starts), tiles)):
        if first:
            columns = (TILE * first, min(TILE * end, problem.n))
            launches.append(update(Update(problem.batch, problem.n, *columns, padded, parts, operands, aligned)))
        # A later panel is narrow or has few rows, and so leans on its pivot chain more.
        band = min(dataflow.band, 2) if first else dataflow.band
        launches.append(replace(dataflow, band=band).launch((first, end), operands.offset))
    return Plan(
        f"{name}/{dataflow.label}",
        (*launches, *dataflow.redo_launches()),
        (problem.matrices,),
        (problem.matrices,),
        max(dataflow.workspace_bytes, operands.offset + plane_bytes),
        dataflow.control_words,
    )


# ======================================================================================================================
# fastchol.engines.widths
#
# Uneven panel widths for the large route: each update ends on a nearly full wave, and the last panel is wide.
#
# One cost model serves every engine's update. Its constants are fitted to an H100's launches. On Blackwell an update is
# taken to be 1.7 times as quick, which is a guess; the waves, which matter more, come from the card's multiprocessors.
# ======================================================================================================================

@dataclass(frozen=True)
class UpdateRates:
    """What the model needs to know of an engine's update."""

    tiles: Callable[[int, int], int]  # how many of its tiles cover so many rows and columns of one matrix
    wave: int  # how many of them run at once
    deep_us: float  # a wave's time for every 128 of depth
    finish_us: float  # and to read and write its tiles
    narrowest: int  # in tiles of 128; a narrower update would be bound by reading its operands


def _panel_microseconds(dataflow: Dataflow, rows: int, width: int) -> float:
    """To factor a panel of so many tiles."""
    problem, card = dataflow.problem, dataflow.card
    # A tile's solve; its product with each tile to its left (by mma.sync, then by wgmma); a tile of the pivot chain.
    solve, products, chain = (12.0, (1.3, 0.95), 10.0) if dataflow.fast else (15.0, (3.7, 2.8), 10.6)
    if dataflow.tall:
        products, chain = (1.1, 0.85), 7.0
    product = products[card.capability == (9, 0) and not problem.portable]
    pairs = width * (width - 1) * (3 * rows - 2 * width + 1) // 6
    work = (solve * (width * rows - width * (width - 1) // 2) + product * pairs) * problem.batch / card.multiprocessors
    return max(chain * width + 0.15 * work, work + 0.3 * chain * width)


def _step_microseconds(dataflow: Dataflow, rates: UpdateRates, first: int, end: int) -> float:
    """To update and factor these columns of tiles."""
    rows, width = dataflow.tiles - first, end - first
    panel = _panel_microseconds(dataflow, rows, width)
    if not first:
        return panel
    load = dataflow.problem.batch * rates.tiles(TILE * rows, TILE * width) / rates.wave
    # A wave that is partly empty runs at a higher clock.
    update = rates.deep_us * first * (0.83 * math.ceil(load) + 0.17 * load) + rates.finish_us * load
    return panel + 5 + update / (1 if dataflow.card.capability == (9, 0) else 1.7)


@functools.lru_cache(maxsize=64)
def fitted_widths(dataflow: Dataflow, widest: int, rates_for: Callable[[Dataflow], UpdateRates]) -> tuple[int, ...]:
    """The widths, of at most `widest`, with the least estimated time. They add up to n rounded up to whole tiles."""
    rates, tiles, most = rates_for(dataflow), dataflow.tiles, widest // TILE
    rest: dict[int, tuple[float, tuple[int, ...]]] = {tiles: (0.0, ())}
    for first in reversed(range(tiles)):
        # An update's tiles are two of these wide; the first panel has no update.
        widths = range(min(rates.narrowest, most), most + 1, 2 if first else 1)
        ends = {min(first + width, tiles) for width in widths}
        time, end = min((_step_microseconds(dataflow, rates, first, end) + rest[end][0], end) for end in ends)
        rest[first] = (time, (TILE * (end - first), *rest[end][1]))
    return rest[0][1]


# ======================================================================================================================
# fastchol.engines.cuda.cholesky.update
#
# The plan of the CUDA engine's large route: panels of dataflow.cu, with update.cu between them.
# ======================================================================================================================

_UPDATE_BYTES = 204 << 10  # a ring of 192 KiB, and the rest
PANELS_OFFERED_FROM = 8192


def update_patches(rows: int, columns: int, parts: int) -> int:
    """How many patches cover a lower trapezoid of so many entries. See update.cu."""
    widest = -(-columns * parts // (2 * TILE))
    lines = -(-rows // (2 * TILE))
    sloped = min((widest - 1) // parts, lines)
    return parts * sloped * (sloped + 1) // 2 + (lines - sloped) * widest


def _update_launch(update: Update, card: Card) -> Launch:
    kernel = cuda_kernel(
        "cholesky_update",
        "cholesky/update.cu",
        FAST=update.parts == 1,
        ALIGNED=update.aligned,
        STAGES=4 if update.parts == 1 else 3,
        SHARED_BYTES=_UPDATE_BYTES,
    )
    patches = update_patches(update.n - update.first, update.end - update.first, update.parts)
    arguments = {
        "input": INPUT,
        "output": OUTPUT,
        "operands": update.operands,
        "control": Address(Buffer.CONTROL),
        "batch": update.batch,
        "n": update.n,
        "first": update.first // TILE,
        "end": -(-update.end // TILE),
        "patches": patches,
    }
    clusters = min(update.batch * patches, card.multiprocessors // 2)
    return Launch(kernel, 2 * clusters, 384, _UPDATE_BYTES, arguments)


def _cuda_rates(dataflow: Dataflow) -> UpdateRates:
    """Fast precision's are those at the card's power limit."""
    parts, deep_us, finish_us = (1, 1.46, 12) if dataflow.fast else (2, 2.1, 6)
    patches = functools.partial(update_patches, parts=parts)
    return UpdateRates(patches, dataflow.card.multiprocessors // 2, deep_us, finish_us, narrowest=4)


def panels_fit(problem: Problem, card: Card) -> bool:
    """The update takes `wgmma` and clusters. It moves matrices by rows, from the input to another tensor."""
    by_rows = not any(FactorFlags.of(problem)._replace(info=False))
    return has_warpgroups(problem, card) and card.multiprocessors > 1 and problem.n > TILE and by_rows


def panels_win(problem: Problem, card: Card) -> bool:
    """Where one launch would fetch too many of its operands from memory."""
    if default_dataflow(problem, card).fast:
        return problem.n > 23170
    return problem.n >= (8192 if problem.batch >= 4 else 11586)


def default_panels(problem: Problem, card: Card) -> PanelsConfiguration:
    """The configuration that a rule without further options gets."""
    default = default_dataflow(problem, card)
    default = replace(
        default, band=min(default.band, 4 if default.fast else 2), express=problem.batch < 4 or default.express
    )
    return PanelsConfiguration(**vars(default), width=8192, fitted=True)


def cuda_panels_plan(problem: Problem, card: Card, chosen: PanelsConfiguration) -> Plan:
    """Panels and updates in turn."""
    dataflow = replace(dataflow_for(problem, card, chosen), planes=False)
    widths = fitted_widths(dataflow, chosen.width, _cuda_rates) if chosen.fitted else chosen.width
    plan = panels_plan("panels", dataflow, widths, lambda update: _update_launch(update, card))
    return replace(plan, outputs=FactorFlags.of(problem).layouts(problem)[1])


# ======================================================================================================================
# fastchol.engines.cuda.cholesky.warp
#
# The plan of warp.cu: one warp a matrix, at n = 64 and just under.
# ======================================================================================================================

_WARPS_IN_A_BLOCK, _RESIDENT_BLOCKS = 4, 2


@dataclass(frozen=True)
class WarpConfiguration(Configuration):
    """It has no choices."""

    family = "warp"


def warp_fits(problem: Problem) -> bool:
    """Doubles would not fit a warp's registers. Smaller or ragged matrices are quicker in a block."""
    return problem.dtype == "float32" and 48 < problem.n <= 64 and problem.rows_aligned


def warp_wins(problem: Problem, card: Card) -> bool:
    """Where it takes one wave and `block` would need two, and no store cuts a sector of 32 bytes."""
    per_multiprocessor = problem.batch / card.multiprocessors
    return 6 < per_multiprocessor <= _WARPS_IN_A_BLOCK * _RESIDENT_BLOCKS and problem.n % 8 == 0


def warp_plan(problem: Problem) -> Plan:
    """One launch, whose warps never wait for each other."""
    flags, shared = FactorFlags.of(problem), _WARPS_IN_A_BLOCK * (strip_bytes(problem) + 256)
    kernel = cuda_kernel(
        "cholesky_warp",
        "cholesky/warp.cu",
        WARPS=_WARPS_IN_A_BLOCK,
        RESIDENT=_RESIDENT_BLOCKS,
        SHARED_BYTES=shared,
        **flags.defines(),
    )
    arguments = {**flags.arguments(), "batch": problem.batch, "n": problem.n}
    launch = Launch(kernel, -(-problem.batch // _WARPS_IN_A_BLOCK), 32 * _WARPS_IN_A_BLOCK, shared, arguments)
    return Plan("warp", (launch,), *flags.layouts(problem))


# ======================================================================================================================
# fastchol.engines.cuda.cholesky.wide
#
# The plan of wide.cu, for 128 < n <= 256. Sizes here mirror the kernel's structs, which assert that they fit.
# ======================================================================================================================

@dataclass(frozen=True)
class WideConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "wide"


def _wide_bytes(problem: Problem) -> int:
    """For each step: two Eliminations, two slots of a panel, the lower strips' operands, scales and a barrier."""
    upper = -(-problem.n // 32)
    return upper * (1024 * (8 + upper) + 144 + 2 * (16 if problem.rows_aligned else 1024))


def wide_fits(problem: Problem, card: Card) -> bool:
    """Whether it can serve the problem."""
    return problem.dtype == "float32" and 128 < problem.n <= 256 and _wide_bytes(problem) <= card.shared_bytes


def wide_wins(problem: Problem, card: Card) -> bool:
    """With blocks to spare, kernels that share out a matrix are about as quick, and one build serves every n."""
    return problem.batch * (4 if problem.n <= 224 else 2) > card.multiprocessors


def wide_plan(problem: Problem) -> Plan:
    """One block a matrix, one warp for every 16 rows."""
    flags, strips, shared = FactorFlags.of(problem), -(-problem.n // 16), _wide_bytes(problem)
    kernel = cuda_kernel(
        "cholesky_wide",
        "cholesky/wide.cu",
        UPPER=-(-strips // 2),
        RESIDENT=2 if strips <= 10 else 1,
        SHARED_BYTES=shared,
        ALIGNED=problem.rows_aligned,
        **flags.defines(),
    )
    launch = Launch(kernel, problem.batch, 32 * strips, shared, {**flags.arguments(), "n": problem.n})
    return Plan("wide", (launch,), *flags.layouts(problem))


# ======================================================================================================================
# fastchol.engines.cuda.engine
#
# The inline CUDA engine's factorization: which kernel family serves a problem, and with which configuration.
# ======================================================================================================================

def _cuda_families(problem: Problem, card: Card) -> list[Configuration]:
    """The default configuration of each family that can serve the problem, the default one first."""
    small = [(8, ThreadsConfiguration()), (32, RegistersConfiguration()), (TILE, BlockConfiguration())]
    large: list[Configuration] = [default_launch(problem, card)] if dataflow_fits(problem, card) else []
    if wide_fits(problem, card):
        large.insert(0 if wide_wins(problem, card) else 1, WideConfiguration())
    if pair_fits(problem, card):
        large.insert(0, PairConfiguration())
    if panels_fit(problem, card):
        large.insert(0 if panels_win(problem, card) else len(large), default_panels(problem, card))
    families = [*(family for largest, family in small if problem.n <= largest), *large]
    if warp_fits(problem):
        families.insert(0 if warp_wins(problem, card) else 1, WarpConfiguration())
    return families


class CudaEngine:
    """float32 and float64, any batch and n, on Ampere and later."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        families = _cuda_families(problem, card)
        if problem.dtype not in ("float32", "float64") or card.capability < (8, 0) or not families:
            return []
        if problem.n < PANELS_OFFERED_FROM:
            families = [each for each in families if not isinstance(each, PanelsConfiguration)]
        default = families[0]
        if isinstance(default, PanelsConfiguration):
            return [each.options() for each in (default, replace(default, width=4096), *families[1:])]
        if warp_fits(problem) and problem.batch > card.multiprocessors:
            return [each.options() for each in families[:2]]
        if not isinstance(default, DataflowConfiguration):
            return [each.options() for each in (families if problem.n > TILE else [default])]
        choices = [
            default,
            replace(default, express=not default.express),
            replace(default, band=default.band + 1 + default.abreast),
        ]
        if default.fast:
            choices.append(replace(default, fast=False))
            if card.architecture in TALL_ARCHITECTURES and problem.n > 4 * TILE:
                choices.append(replace(default, tall=not default.tall))
        if default.abreast:
            choices.append(replace(default, abreast=False, band=default.band // 2))
        if default.resident:
            choices.append(replace(default, resident=False))
        elif problem.batch > 16:
            choices.append(replace(default, group=-(-default.group // 2)))
        if card.is_like_b200:
            choices.append(replace(default, tensor_memory=True))
            if default.fast and problem.n > 4 * TILE:
                choices.append(replace(default, tensor_memory=True, tall=not default.tall))
        return [choice.options() for choice in (*choices, *families[1:])]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for a candidate, or for any other options of a family."""
        chosen = configure(options, *_cuda_families(problem, card))
        if isinstance(chosen, PanelsConfiguration):
            return cuda_panels_plan(problem, card, chosen)
        if isinstance(chosen, DataflowConfiguration):
            return dataflow_for(problem, card, chosen).plan()
        if isinstance(chosen, WideConfiguration):
            return wide_plan(problem)
        if isinstance(chosen, WarpConfiguration):
            return warp_plan(problem)
        if isinstance(chosen, PairConfiguration):
            return pair_plan(problem)
        if isinstance(chosen, ThreadsConfiguration):
            return threads_plan(problem)
        return block_plan(problem, card) if isinstance(chosen, BlockConfiguration) else registers_plan(problem, card)


# ======================================================================================================================
# fastchol.engines.cute.tiling
#
# How an update is cut into tiles, and a tile into stages. The host and the kernels share this arithmetic.
# ======================================================================================================================

class CuteTiling:
    """A cluster of two blocks computes a tile of 256 rows. Each takes 128 of them, and both need the same columns.

    Operands travel in boxes of 128 rows by 64 halves. A stage holds a block's own rows, one box for each part, and then
    the two shared boxes: the two halves of the tile's columns or, in full precision, their two parts.
    """

    BOX_ROWS = 128
    BOX_DEPTH = 64  # 128 bytes, the widest swizzle
    BOX_BYTES = 2 * BOX_ROWS * BOX_DEPTH
    ROWS = 2 * BOX_ROWS
    RING_BYTES = 12 * BOX_BYTES
    SHARED_BYTES = RING_BYTES + 1024  # then a draft of the tensor map, and the barriers
    MAP_BYTES = 128
    WORKERS = 8  # warps; a third warpgroup holds the loader
    THREADS = 384

    def __init__(self, parts: int) -> None:
        self.parts = parts
        self.columns = 256 // parts  # full precision keeps a partial sum beside each total
        self.stage_bytes = (parts + 2) * self.BOX_BYTES
        self.stages = self.RING_BYTES // self.stage_bytes

    def count(self, rows: int, columns: int) -> int:
        """The tiles that reach the lower trapezoid of so many rows and columns."""
        down, across = -(-rows // self.ROWS), -(-columns // self.columns)
        sloped = across // self.parts
        return self.parts * sloped * (sloped + 1) // 2 + (down - sloped) * across

    def locate(self, index: Any, across: Any, least: Callable[[Any, Any], Any], root: Callable[[Any], Any]) -> Any:
        """The row and column of a tile, counted row by row, so that tiles which run together share operands in L2.

        Row r has `parts * (r + 1)` tiles, up to `across`. `least` and `root` are the minimum and the integer square
        root, on the host or in the kernel. The 5 keeps the radicand clear of odd squares, where rounding could tell.
        """
        sloped = least((root(8 * (index // self.parts) + 5) - 1) // 2, across // self.parts)
        rest = index - self.parts * sloped * (sloped + 1) // 2
        return sloped + rest // across, rest % across


# ======================================================================================================================
# fastchol.engines.cute.tracer
#
# The CuTe DSL, imported on first use, as a tracer: running a Python function once emits a kernel.
#
# The DSL's source rewriter is off, since it would tie kernels to modules that import the DSL at the top. So a plain `for`
# or `if` is resolved while tracing, and `loop` and `when` are those that run on the GPU.
# ======================================================================================================================

_CUTE_LOCK = threading.Lock()  # the DSL keeps one compilation's state in a global


class CuteTracer:
    """The DSL's modules, and control flow and inline PTX on top of them."""

    def __init__(self) -> None:
        try:
            import cutlass
            from cutlass import cute
            from cutlass._mlir import ir
            from cutlass._mlir.dialects import llvm, scf
        except ImportError as error:
            raise BuildError(f"the CuTe engine needs nvidia-cutlass-dsl; install fastchol[cute]: {error}") from error
        self.cutlass: Any = cutlass
        self.cute: Any = cute
        self._ir, self._llvm, self._scf = ir, llvm, scf
        self._types = {"h": cutlass.Int16, "r": cutlass.Int32, "l": cutlass.Int64, "f": cutlass.Float32}

    def loop(self, *bounds: Any) -> Iterator[Any]:
        """Like `range`, at run time. Values pass between iterations only through tensors."""
        cutlass = self.cutlass
        for index in cutlass.for_generate(*map(cutlass.Int32, bounds), unroll=cutlass.LoopUnroll(count=1)):
            yield cutlass.Int32(index)
            cutlass.yield_out()

    @contextlib.contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        """Like `if`, at run time."""
        with self._ir.InsertionPoint(self._scf.IfOp(condition.ir_value()).then_block):
            yield
            self._scf.yield_([])

    def ptx(self, text: str, kinds: str = "", *operands: Any, results: str = "") -> list[Any]:
        """Inline PTX, with one constraint letter for each operand and each result. `$0` is the first result."""
        types = [self._types[kind] for kind in results]
        packed = self._llvm.StructType.get_literal([t.mlir_type for t in types]) if len(types) > 1 else None
        value = self._llvm.inline_asm(
            packed or (types[0].mlir_type if types else None),
            [self._types[kind](operand).ir_value() for kind, operand in zip(kinds, operands, strict=True)],
            text,
            ",".join([*(f"={kind}" for kind in results), *kinds, "~{memory}"]),
            has_side_effects=True,
        )
        if packed is None:
            return [t(value) for t in types]
        return [t(self._llvm.extractvalue(t.mlir_type, value, [i])) for i, t in enumerate(types)]

    @staticmethod
    def entry(words: int) -> str:
        """What the DSL names the kernel that `compile` makes."""
        return f"kernel_cutlass_triangular_update_{'Int64' * words}_0"

    def compile(
        self,
        body: Callable[..., None],
        words: int,
        threads: int,
        cluster: int,
        architecture: str,
        line_info: bool = False,
    ) -> bytes:
        """The cubin of a kernel that runs `body` on so many 64-bit arguments. Needs no GPU."""
        cute, ir = self.cute, self._ir

        def triangular_update(arguments: Any) -> None:
            # With the cluster's size in the cubin, a plain launch or graph node starts it.
            attributes = ir.InsertionPoint.current.block.owner.attributes
            attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([cluster, 1, 1])
            body(*arguments)

        def launcher() -> None:  # never called: the DSL compiles only kernels that something launches
            kernel = cute.kernel(preprocess=False)(triangular_update)
            launch = kernel(tuple(self.cutlass.Int64(self.cutlass.Int64(0).ir_value()) for _ in range(words)))
            launch.launch(grid=(cluster, 1, 1), block=(threads, 1, 1), smem=0, min_blocks_per_mp=1)

        with _CUTE_LOCK, tempfile.TemporaryDirectory() as folder:
            try:
                options = (
                    f"--gpu-arch {architecture} --keep-cubin --dump-dir '{folder}'"
                    + " --generate-line-info" * line_info
                )
                compiled = cute.compile(cute.jit(preprocess=False)(launcher), options=options, no_jit_engine=True)
            except Exception as error:
                raise BuildError(f"the CuTe DSL could not compile the update for {architecture}: {error}") from error
        cubin = bytes(compiled.__cubin__)
        if f"{self.entry(words)}\0".encode() not in cubin:
            raise BuildError(
                f"nvidia-cutlass-dsl {self.cutlass.__version__} names kernels unlike 4.5; install fastchol[cute]"
            )
        return cubin


# ======================================================================================================================
# fastchol.engines.cute.update
#
# The triangular update, less its tensor core instructions. See `Update` for what it computes.
#
# Persistent clusters of two blocks take the lower tiles in turn. In each block a loader warp fills a ring of stages by
# TMA: its own rows, and one of the two shared boxes, which it multicasts to both blocks. So a stage is refilled only when
# both blocks have emptied it. Eight worker warps each end a tile with the sums of 16 rows in registers, and write them.
# Clusters never wait for one another.
#
# TMA weaves the operands' rows: row `4 * q + 2 * h + e` of each 16 lands in place `8 * h + 2 * q + e`. The two pairs of
# sums that a lane gets in 16 columns are then four adjacent entries of the matrix, which it reads and writes at once.
# ======================================================================================================================

def woven(values: Sequence[Any]) -> list[Any]:
    """From a lane's order of sums to that of its rows' pieces, and back."""
    return [values[group + index] for group in range(0, len(values), 8) for index in (0, 1, 4, 5, 2, 3, 6, 7)]


class CuteTile(NamedTuple):
    """A block's half of a tile, as run-time values."""

    turn: Any  # how many tiles the block has had before
    matrix: Any
    top: Any
    left: Any


class CuteUpdate(ABC):
    """Traces the kernel. A subclass supplies the products."""

    ARGUMENTS = 10

    def __init__(self, dsl: CuteTracer, tiling: CuteTiling, aligned: bool) -> None:
        self.dsl, self.tiling, self.aligned = dsl, tiling, aligned
        self.cute, self.arch = dsl.cute, dsl.cute.arch

    @abstractmethod
    def prepare(self) -> None:
        """Sets up `emptied` and whatever else the products need. Every thread runs it, before the first barrier."""

    @abstractmethod
    def assist(self) -> None:
        """What the warp after the loader does."""

    @abstractmethod
    def strip_row(self) -> Any:
        """The first of this worker's 16 rows, among the block's 128."""

    @abstractmethod
    def strip_sums(self, tile: CuteTile, start: Sequence[Any]) -> Sequence[Any]:
        """A lane's sums in fast precision, and in full precision `start` less them.

        In woven order, entry i is in row `lane // 4 + i // 2 % 2 * 8` of the strip, and in column
        `i // 4 * 8 + lane % 4 * 2 + i % 2`.
        """

    def trace(self, source: Any, target: Any, operands: Any, maps: Any, *sizes: Any) -> None:
        """The kernel. `maps` has room for a tensor map for each block."""
        dsl, arch, tiling, cutlass = self.dsl, self.arch, self.tiling, self.dsl.cutlass
        self.source, self.target = source, target
        self.batch, self.n, self.first, self.end, self.padded, self.per_matrix = map(cutlass.Int32, sizes)
        self.steps = self.first // tiling.BOX_DEPTH
        self.block, self.lane = arch.block_idx()[0], arch.lane_idx()
        self.warp = arch.make_warp_uniform(arch.thread_idx()[0] // 32)
        self.rank = self.block % 2
        clusters = arch.grid_dim()[0] // 2
        self.turns = (self.batch * self.per_matrix - self.block // 2 + clusters - 1) // clusters

        self.ring = arch.get_dyn_smem(cutlass.Uint8, alignment=1024)
        self.filled = self.cute.recast_ptr(self.ring + (tiling.RING_BYTES + tiling.MAP_BYTES), dtype=cutlass.Int64)
        self.emptied = self.filled + tiling.stages
        self.init_barriers(self.filled, tiling.stages, arrivals=1)
        self.prepare()
        arch.mbarrier_init_fence()
        arch.sync_threads()
        arch.cluster_arrive()
        arch.cluster_wait()

        def work() -> None:
            arch.setmaxregister_increase(232)
            for tile in self.tiles():
                diagonals = self.load_diagonals(tile)
                if tiling.parts == 1:
                    sums = self.strip_sums(tile, ())
                    entries = self.read_strip(tile, diagonals)
                    self.write_strip(tile, (entry - term for entry, term in zip(entries, woven(sums), strict=True)))
                else:
                    # Small terms would be lost in a sum from zero, but not in what is left of the input.
                    start = woven(list(self.read_strip(tile, diagonals)))
                    self.write_strip(tile, iter(woven(self.strip_sums(tile, start))))

        def serve() -> None:
            arch.setmaxregister_decrease(40)
            with dsl.when(self.warp == tiling.WORKERS):
                self.run_loader(operands, maps + self.block * tiling.MAP_BYTES)
            with dsl.when(self.warp == tiling.WORKERS + 1):
                self.assist()

        cutlass.if_generate(self.warp < tiling.WORKERS, work, serve)

    def init_barriers(self, barriers: Any, count: int, arrivals: int) -> None:
        """One thread sets up `count` adjacent barriers."""
        with self.dsl.when(self.arch.thread_idx()[0] == 0):
            for index in range(count):
                self.arch.mbarrier_init(barriers + index, arrivals)

    def tiles(self) -> Iterator[CuteTile]:
        """A run-time loop over this block's tiles."""
        tiling, cutlass = self.tiling, self.dsl.cutlass
        across = (self.end - self.first + tiling.columns - 1) // tiling.columns

        def root(value: Any) -> Any:
            return cutlass.Int32(self.dsl.ptx("sqrt.approx.f32 $0, $1;", "f", value, results="f")[0])

        for turn in self.dsl.loop(self.turns):
            index = self.block // 2 + turn * (self.arch.grid_dim()[0] // 2)
            row, column = tiling.locate(index % self.per_matrix, across, cutlass.min, root)
            top = self.first + row * tiling.ROWS + self.rank * tiling.BOX_ROWS
            yield CuteTile(turn, index // self.per_matrix, top, self.first + column * tiling.columns)

    def ring_place(self, count: Any) -> tuple[Any, Any]:
        """The round and the stage of the ring's `count`-th use. Unsigned division is the cheaper one."""
        cutlass = self.dsl.cutlass
        rounds = cutlass.Int32(cutlass.Uint32(count) // cutlass.Uint32(self.tiling.stages))
        return rounds, count - rounds * self.tiling.stages

    def await_stage(self, barriers: Any, count: Any, lag: int = 0) -> Any:
        """Waits for the barrier of the ring's `count`-th use, or that of `lag` rounds before, and returns the stage."""
        rounds, stage = self.ring_place(count)
        self.arch.mbarrier_wait(barriers + stage, (rounds + lag) & 1)
        return stage

    def products(self, stage: Any) -> list[tuple[Any, Any]]:
        """The pairs of boxes to multiply, as pointers. Small terms go first, since tensor cores truncate."""
        tiling, cute = self.tiling, self.cute
        start = (self.ring + stage * tiling.stage_bytes).align(1024)

        def box(index: int) -> Any:
            return cute.recast_ptr(
                start + index * tiling.BOX_BYTES, cute.make_swizzle(3, 4, 3), self.dsl.cutlass.Float16
            )

        pairs = [(0, 1)] if tiling.parts == 1 else [(1, 2), (0, 3), (0, 2)]
        return [(box(left), box(right)) for left, right in pairs]

    def less_runs(
        self, start: Sequence[Any], first: Any, end: Any, sums_of: Callable[[Any], Iterable[Any]]
    ) -> list[Any]:
        """In full precision, `start` less the sums of each run of stages. See `TRUNCATION`.

        What a subtraction rounds off joins the next, so that a large entry loses no faint updates.
        """
        text = "{ .reg .b32 b; .reg .pred p; mov.b32 b, $1; and.b32 b, b, 7; setp.ne.u32 p, b, 0; "
        text += "selp.f32 $0, $2, 0fBF800000, p; }"
        entries, rests = (self.cute.make_rmem_tensor(len(start), self.dsl.cutlass.Float32) for _ in range(2))
        for index, entry in enumerate(start):
            entries[index], rests[index] = entry, 0.0
        for run in self.dsl.loop(first, end):
            for index, term in enumerate(sums_of(run)):
                change = rests[index] + term * self.dsl.ptx(text, "ff", term, -TRUNCATION, results="f")[0]
                whole = entries[index] + change
                entries[index], rests[index] = whole, change + (entries[index] - whole)
        return [entries[index] for index in range(len(start))]

    def byte_offset(self, matrix: Any, row: Any, column: Any) -> Any:
        """Of an entry of the input or the output."""
        return 4 * ((self.dsl.cutlass.Int64(matrix) * self.n + row) * self.n + column)

    # ---- The loader

    def make_tensor_map(self, operands: Any, place: Any) -> None:
        """Describes the operands to the TMA unit. Made here and not on the host, the launch needs only plain words."""
        dsl, tiling = self.dsl, self.tiling
        draft = self.ring.toint() + tiling.RING_BYTES
        dsl.ptx("st.shared.b32 [$0], 0;", "r", draft + 4 * self.lane)
        self.arch.sync_warp()

        def put(field: str, value: Any, dimension: int | None = None) -> None:
            bits, kind = (64, "l") if field in ("global_address", "global_stride") else (32, "r")
            text = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} [$0], "
            text += "" if dimension is None else f"{dimension}, "
            if isinstance(value, int):
                dsl.ptx(f"{text}{value};", "r", draft)
            else:
                dsl.ptx(f"{text}$1;", f"r{kind}", draft, value)

        pitch = 2 * dsl.cutlass.Int64(self.padded)
        # Along a row, then the rows of a group of 16 in woven order, then the groups of all planes.
        extents = (self.first, 2, 4, 2, self.batch * tiling.parts * (self.padded // 16))
        box = (tiling.BOX_DEPTH, 2, 4, 2, tiling.BOX_ROWS // 16)
        with dsl.when(self.lane == 0):
            put("global_address", operands)
            put("rank", len(box) - 1)
            for dimension in range(len(box)):
                put("global_dim", extents[dimension], dimension)
                put("box_dim", box[dimension], dimension)
                put("element_stride", 1, dimension)
            for dimension, rows in enumerate((1, 4, 2, 16)):
                put("global_stride", pitch * rows, dimension)
            put("elemtype", 6)  # fp16
            put("swizzle_mode", 3)  # 128 bytes
        self.arch.sync_warp()
        publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        dsl.ptx(f"{publish} [$0], [$1], 128;", "lr", place, draft)
        dsl.ptx("fence.proxy.tensormap::generic.acquire.gpu [$0], 128;", "l", place)
        self.arch.cp_async_bulk_commit_group()  # the copy above is a bulk one underneath
        self.arch.cp_async_bulk_wait_group(0, read=True)
        self.arch.sync_warp()

    def run_loader(self, operands: Any, tensor_map: Any) -> None:
        """Fills the ring, running ahead into the next tile while the workers write."""
        dsl, tiling = self.dsl, self.tiling
        self.make_tensor_map(operands, tensor_map)
        copy = "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        places = "[$0], [$1, {$2, 0, 0, 0, $3}], [$4]"
        for tile in self.tiles():
            plane, matrix = self.padded // 16, tile.matrix * tiling.parts * (self.padded // 16)  # in groups of rows
            own = matrix + tile.top // 16
            shared = matrix + tile.left // 16 + self.rank * (tiling.BOX_ROWS // 16 if tiling.parts == 1 else plane)
            for step in dsl.loop(self.steps):
                stage = self.await_stage(self.emptied, tile.turn * self.steps + step, lag=1)
                start, filled = self.ring.toint() + stage * tiling.stage_bytes, self.filled + stage
                source = (tensor_map, step * tiling.BOX_DEPTH)
                with self.arch.elect_one():
                    self.arch.mbarrier_arrive_and_expect_tx(filled, tiling.stage_bytes)
                    box = start + (tiling.parts + self.rank) * tiling.BOX_BYTES
                    text = f"{copy}.multicast::cluster {places}, $5;"
                    dsl.ptx(text, "rlrrrh", box, *source, shared, filled.toint(), 0b11)
                    for part in range(tiling.parts):
                        box = start + part * tiling.BOX_BYTES
                        dsl.ptx(f"{copy} {places};", "rlrrr", box, *source, own + part * plane, filled.toint())
        # The block must outlive its partner's last arrivals on these barriers.
        for extra in range(tiling.stages):
            self.await_stage(self.emptied, self.turns * self.steps + extra, lag=1)

    # ---- The workers

    def row_end(self, row: Any) -> Any:
        """The column at which the update's part of a row ends."""
        cutlass = self.dsl.cutlass
        return cutlass.Int32(cutlass.select_(row < self.n, cutlass.min(row + 1, self.end), 0))

    def lane_rows(self, tile: CuteTile) -> list[Any]:
        """The two rows in which this lane has sums."""
        return [tile.top + self.strip_row() + self.lane // 8 * 4 + 2 * half + self.lane // 4 % 2 for half in range(2)]

    def load_diagonals(self, tile: CuteTile) -> list[Any]:
        """The bits of the input's diagonal at this lane's rows, and then at every 32nd of the tile's columns."""
        indices = [*self.lane_rows(tile), *(tile.left + c + self.lane for c in range(0, self.tiling.columns, 32))]
        inside = (self.dsl.cutlass.min(index, self.n - 1) for index in indices)
        places = (self.source + self.byte_offset(tile.matrix, index, index) for index in inside)
        return [self.dsl.ptx("ld.global.nc.b32 $0, [$1];", "l", place, results="r")[0] for place in places]

    def scale_for(self, bits: Any) -> Any:
        """The power of two that scales the row and column of this diagonal entry."""
        exponent = 205 - (((bits >> 23 & 255) + 1) >> 1)
        return self.dsl.ptx("mov.b32 $0, $1;", "r", exponent << 23, results="f")[0]

    def load_four(self, row: Any, room: Any, column: int) -> list[Any]:
        """Four floats, from `column` past the address `row`. Where rows are aligned, the first decides for all.

        Those at `room` or beyond are zeros: a register that is only sometimes written stays live for good, and spills.
        """
        if self.aligned:
            zeros = " ".join(f"mov.b32 ${index}, 0;" for index in range(4))
            load = f"ld.global.cs.v4.f32 {{$0, $1, $2, $3}}, [$4 + {4 * column}]"
            text = f"{{ .reg .pred p; {zeros} setp.gt.s32 p, $5, {column}; @p {load}; }}"
            return self.dsl.ptx(text, "lr", row, room, results="ffff")
        text = "{{ .reg .pred p; mov.b32 $0, 0; setp.gt.s32 p, $2, {}; @p ld.global.f32 $0, [$1 + {}]; }}"
        return [self.dsl.ptx(text.format(c, 4 * c), "lr", row, room, results="f")[0] for c in range(column, column + 4)]

    def store_four(self, row: Any, room: Any, column: int, values: Sequence[Any]) -> None:
        """The reverse of `load_four`. What an aligned store writes past `room` is above the diagonal."""
        guard = "{ .reg .pred p; setp.gt.s32 p, $1, "
        if self.aligned:
            text = f"{guard}{column}; @p st.global.v4.f32 [$0 + {4 * column}], {{$2, $3, $4, $5}}; }}"
            self.dsl.ptx(text, "lrffff", row, room, *values)
            return
        for c, value in enumerate(values, start=column):
            self.dsl.ptx(f"{guard}{c}; @p st.global.f32 [$0 + {4 * c}], $2; }}", "lrf", row, room, value)

    def lane_places(self, tile: CuteTile, matrices: Any) -> list[tuple[Any, Any]]:
        """For each of this lane's two rows, the address of its first entry, and the columns left from there."""
        column = tile.left + self.lane % 4 * 4
        return [
            (matrices + self.byte_offset(tile.matrix, row, column), self.row_end(row) - column)
            for row in self.lane_rows(tile)
        ]

    def read_strip(self, tile: CuteTile, diagonals: Sequence[Any]) -> Iterator[Any]:
        """This lane's entries of the scaled input: in each 16 columns, four of its first row and four of its second."""
        scales, places = [self.scale_for(bits) for bits in diagonals], self.lane_places(tile, self.source)
        mine = self.lane % 4 * 4
        for start in range(0, self.tiling.columns, 128):  # as many loads in flight as the registers hold
            groups = range(start, start + 128, 16)
            loaded = [[self.load_four(*place, group) for place in places] for group in groups]
            for group, entries in zip(groups, loaded, strict=True):
                across = [self.arch.shuffle_sync(scales[2 + group // 32], group % 32 + mine + c) for c in range(4)]
                yield from (entries[half][c] * scales[half] * across[c] for half in range(2) for c in range(4))

    def write_strip(self, tile: CuteTile, entries: Iterator[Any]) -> None:
        """Takes entries in that order, each only when it is about to be stored."""
        places = self.lane_places(tile, self.target)
        for group in range(0, self.tiling.columns, 16):
            for place in places:
                self.store_four(*place, group, [next(entries) for _ in range(4)])


# ======================================================================================================================
# fastchol.engines.cute.blackwell
#
# The update's products on Blackwell, with `tcgen05`. Compiled and inspected, but never run: see docs/cute.md.
#
# The warp after the loader issues all products, into two buffers of tensor memory in turn. A buffer takes one run of
# stages: a whole tile's or, in full precision, a single one. The workers drain one buffer while the other fills.
# ======================================================================================================================

class CuteBlackwellUpdate(CuteUpdate):
    """For sm_100a."""

    def prepare(self) -> None:
        """Both blocks' issuers release a stage. Tensor memory has 512 columns, all of which fast precision takes."""
        tiling = self.tiling
        self.summed = self.emptied + tiling.stages
        self.drained = self.summed + 2
        self.memory_slot = self.cute.recast_ptr(self.drained + 2, dtype=self.dsl.cutlass.Int32)
        self.runs: Any = 1 if tiling.parts == 1 else self.steps  # in a tile
        self.run_steps: Any = self.steps if tiling.parts == 1 else 1
        self.init_barriers(self.emptied, tiling.stages, arrivals=2)
        self.init_barriers(self.summed, 2, arrivals=1)
        self.init_barriers(self.drained, 2, arrivals=tiling.WORKERS)
        with self.dsl.when(self.warp == tiling.WORKERS + 1):
            self.arch.alloc_tmem(2 * tiling.columns, self.memory_slot, is_two_cta=False)
            self.arch.relinquish_tmem_alloc_permit(is_two_cta=False)
        self.dsl.ptx("tcgen05.fence::before_thread_sync;")

    def tensor_memory(self) -> Any:
        """The first buffer. An address is a row times 2^16 plus a column."""
        return self.arch.retrieve_tmem_ptr(self.dsl.cutlass.Float32, 16, self.memory_slot)

    def await_buffer(self, barriers: Any, run: Any, lag: int = 0) -> None:
        """Waits for the barrier of a run's buffer, or for its use `lag` rounds before."""
        self.arch.mbarrier_wait(barriers + (run & 1), ((run >> 1) + lag) & 1)
        self.dsl.ptx("tcgen05.fence::after_thread_sync;")

    def multiply_stage(self, count: Any, buffer: Any, adding: Any) -> None:
        """Starts the products of the ring's `count`-th stage, which both loaders may refill once they are done."""
        cute, cutlass, tiling = self.cute, self.dsl.cutlass, self.tiling
        tcgen05, major = cute.nvgpu.tcgen05, cute.nvgpu.OperandMajorMode.K
        shape, source = (tiling.BOX_ROWS, tiling.columns), tcgen05.OperandSource.SMEM
        atom = tcgen05.MmaF16BF16Op(
            cutlass.Float16, cutlass.Float32, (*shape, 16), tcgen05.CtaGroup.ONE, source, major, major
        )
        mma = cute.make_tiled_mma(atom)
        whole = mma.get_slice(0)
        sums = cute.make_tensor(buffer, mma.make_fragment_C(mma.partition_shape_C(shape)).layout)

        def operand(box: Any, rows: int) -> Any:
            return cute.make_tensor(box, cute.make_layout((rows, tiling.BOX_DEPTH), stride=(tiling.BOX_DEPTH, 1)))

        stage = self.await_stage(self.filled, count)
        self.dsl.ptx("tcgen05.fence::after_thread_sync;")
        for left_box, right_box in self.products(stage):
            left = mma.make_fragment_A(whole.partition_A(operand(left_box, tiling.BOX_ROWS)))
            right = mma.make_fragment_B(whole.partition_B(operand(right_box, tiling.columns)))
            for k in range(tiling.BOX_DEPTH // 16):
                mma.set(tcgen05.Field.ACCUMULATE, adding)
                cute.gemm(mma, sums, left[None, None, k], right[None, None, k], sums)
                adding = True
        with self.arch.elect_one():
            tcgen05.commit(self.emptied + stage, mask=0b11)

    def assist(self) -> None:
        """Issues every product, and frees the tensor memory when the workers have drained it."""
        dsl, columns = self.dsl, self.tiling.columns
        dsl.ptx("tcgen05.fence::after_thread_sync;")
        memory, runs = self.tensor_memory(), self.turns * self.runs
        for run in dsl.loop(runs):
            self.await_buffer(self.drained, run, lag=1)
            for step in dsl.loop(self.run_steps):
                self.multiply_stage(run * self.run_steps + step, memory + (run & 1) * columns, adding=step > 0)
            with self.arch.elect_one():
                self.cute.nvgpu.tcgen05.commit(self.summed + (run & 1))
        for extra in range(2):
            self.await_buffer(self.drained, runs + extra, lag=1)
        self.arch.dealloc_tmem(memory, 2 * columns, is_two_cta=False)

    def strip_row(self) -> Any:
        """Warp w can reach only the 32 rows of tensor memory from `32 * (w % 4)`, so two warps split them."""
        return 32 * (self.warp % 4) + 16 * (self.warp // 4)

    def drain(self, run: Any) -> Iterator[Any]:
        """Moves this worker's strip of a buffer to registers, 64 columns at a time as they are wanted.

        The shape `16x256b` lays them out as `wgmma` does.
        """
        columns = self.tiling.columns
        self.await_buffer(self.summed, run)
        start = self.tensor_memory().toint() + (self.strip_row() << 16) + (run & 1) * columns
        registers = ", ".join(f"${index}" for index in range(32))
        text = f"tcgen05.ld.sync.aligned.16x256b.x8.b32 {{{registers}}}, [$32]; tcgen05.wait::ld.sync.aligned;"
        for column in range(0, columns, 64):
            sums = self.dsl.ptx(text, "r", start + column, results="f" * 32)
            if column + 64 == columns:
                self.dsl.ptx("tcgen05.fence::before_thread_sync;")
                self.arch.sync_warp()
                with self.arch.elect_one():
                    self.arch.mbarrier_arrive(self.drained + (run & 1))
            yield from sums

    def strip_sums(self, tile: CuteTile, start: Sequence[Any]) -> Sequence[Any]:
        """In full precision, the runs are subtracted with proper rounding."""
        if self.tiling.parts == 1:
            return list(self.drain(tile.turn))
        return self.less_runs(start, tile.turn * self.runs, (tile.turn + 1) * self.runs, self.drain)


# ======================================================================================================================
# fastchol.engines.cute.hopper
#
# The update's products on Hopper: each of the two worker warpgroups sums 64 rows in its registers with `wgmma`.
# ======================================================================================================================

class CuteHopperUpdate(CuteUpdate):
    """For sm_90a."""

    def prepare(self) -> None:
        """Every worker of both blocks releases a stage."""
        self.init_barriers(self.emptied, self.tiling.stages, arrivals=2 * self.tiling.WORKERS)

    def assist(self) -> None:
        """The workers issue their own products."""

    def strip_row(self) -> Any:
        """Strips are in the order of their warps."""
        return 16 * self.warp

    def multiply_stage(self, count: Any, sums: Any, fresh: bool) -> None:
        """Starts the products of the ring's `count`-th stage. They replace `sums` if `fresh`, or else add to them."""
        cute, cutlass, tiling = self.cute, self.dsl.cutlass, self.tiling
        warpgroup, major = cute.nvgpu.warpgroup, cute.nvgpu.OperandMajorMode.K
        shape = (64, tiling.columns, 16)
        atom = warpgroup.MmaF16BF16Op(
            cutlass.Float16, cutlass.Float32, shape, warpgroup.OperandSource.SMEM, major, major
        )
        mma = cute.make_tiled_mma(atom, (2, 1, 1))
        mine = mma.get_slice(self.warp // 4 * 128)

        def operand(box: Any, rows: int) -> Any:
            return cute.make_tensor(box, cute.make_layout((rows, tiling.BOX_DEPTH), stride=(tiling.BOX_DEPTH, 1)))

        stage = self.await_stage(self.filled, count)
        warpgroup.fence()
        for left_box, right_box in self.products(stage):
            left = mma.make_fragment_A(mine.partition_A(operand(left_box, tiling.BOX_ROWS)))
            right = mma.make_fragment_B(mine.partition_B(operand(right_box, tiling.columns)))
            for k in range(tiling.BOX_DEPTH // 16):
                mma.set(warpgroup.Field.ACCUMULATE, not fresh)
                cute.gemm(mma, sums, left[None, None, k], right[None, None, k], sums)
                fresh = False
        warpgroup.commit_group()

    def release_stage(self, count: Any) -> None:
        """Tells both loaders that this warp has read the ring's `count`-th stage."""
        with self.dsl.when(self.lane < 2):
            self.arch.mbarrier_arrive(self.emptied + self.ring_place(count)[1], self.lane)

    def strip_sums(self, tile: CuteTile, start: Sequence[Any]) -> Sequence[Any]:
        """In full precision, a stage's products are summed apart and subtracted with proper rounding."""
        dsl, cute, wait = self.dsl, self.cute, self.cute.nvgpu.warpgroup.wait_group
        shape = ((2, 2, self.tiling.columns // 8), 1, 1)
        sums = cute.make_rmem_tensor(shape, dsl.cutlass.Float32)
        before = tile.turn * self.steps

        def sums_of(count: Any) -> list[Any]:
            wait(0)
            self.release_stage(count)
            return [sums[index] for index in range(cute.size(sums))]

        def one_stage(count: Any) -> list[Any]:
            self.multiply_stage(count, sums, fresh=True)
            return sums_of(count)

        if self.tiling.parts == 2:
            return self.less_runs(start, before, before + self.steps, one_stage)
        self.multiply_stage(before, sums, fresh=True)
        for count in dsl.loop(before + 1, before + self.steps):
            self.multiply_stage(count, sums, fresh=False)
            wait(1)
            self.release_stage(count - 1)
        return sums_of(before + self.steps - 1)


# ======================================================================================================================
# fastchol.engines.cute.engine
#
# The CuTe DSL engine: the large route, with a persistent triangular update between its panels.
# ======================================================================================================================

CUTE_FITTED_FROM = 8192
CUTE_UPDATES: dict[str, type[CuteUpdate]] = {"sm_90a": CuteHopperUpdate, "sm_100a": CuteBlackwellUpdate}


@functools.cache
def _cute_recipe(update: type[CuteUpdate]) -> tuple[str, ...]:
    """The methods and constants that make a kernel. It is the same in the package and the bundle, and needs no DSL."""
    members = (item for owner in (CuteTracer, CuteTiling, CuteUpdate, update) for item in vars(owner).items())
    recipe = []
    for name, member in members:
        function = inspect.unwrap(member)
        if name.isupper():
            recipe.append(f"{name} = {member!r}")
        elif inspect.isfunction(function):
            recipe.append(inspect.getsource(function))
    return tuple(recipe)


@dataclass(frozen=True)
class CuteKernel:
    """The update for operands of one or two parts. Sizes are arguments, so it serves every problem."""

    parts: int
    aligned: bool

    @property
    def entry(self) -> str:
        """The function's name in the cubin."""
        return CuteTracer.entry(CuteUpdate.ARGUMENTS)

    def build(self, architecture: str) -> bytes:
        """The cubin. The DSL is imported only if the cache lacks it."""
        if architecture not in CUTE_UPDATES:
            raise BuildError(f"the CuTe engine is for {' and '.join(CUTE_UPDATES)}, not {architecture}")
        update = CUTE_UPDATES[architecture]

        def compile_update(line_info: bool) -> bytes:
            dsl, tiling = CuteTracer(), CuteTiling(self.parts)
            body = update(dsl, tiling, self.aligned).trace
            return dsl.compile(body, update.ARGUMENTS, tiling.THREADS, 2, architecture, line_info)

        recipe = (self, architecture, _cute_recipe(update))
        return cached_cubin("cute_update", recipe, installed_versions("nvidia-cutlass-dsl"), compile_update)


def cute_launch(update: Update, card: Card) -> Launch:
    """The launch for one update. It keeps a tensor map for each block in the workspace, just after the operands."""
    tiling = CuteTiling(update.parts)
    tiles = tiling.count(update.n - update.first, update.end - update.first)
    clusters = min(update.batch * tiles, card.multiprocessors // 2)
    maps = replace(update.operands, offset=update.operands.offset + 2 * update.batch * update.parts * update.padded**2)
    arguments = {
        "source": INPUT,
        "target": OUTPUT,
        "operands": update.operands,
        "maps": maps,
        "batch": update.batch,
        "n": update.n,
        "first": update.first,
        "end": update.end,
        "padded": update.padded,
        "per_matrix": tiles,
    }
    kernel = CuteKernel(update.parts, update.aligned)
    return Launch(kernel, 2 * clusters, tiling.THREADS, tiling.SHARED_BYTES, arguments)


def cute_rates(dataflow: Dataflow) -> UpdateRates:
    """The update, for the choice of panel widths. A tile takes a cluster of two blocks."""
    tiling, deep_us = CuteTiling(1 if dataflow.fast else 2), 1.4 if dataflow.fast else 2.1
    return UpdateRates(tiling.count, dataflow.card.multiprocessors // 2, deep_us, finish_us=7, narrowest=4)


class CuteEngine:
    """float32, any batch and n > 128, on Hopper and, untried, on Blackwell."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first. Each has at least one update."""
        if problem.dtype != "float32" or problem.n <= TILE or problem.portable or card.architecture not in CUTE_UPDATES:
            return []
        default = PanelsConfiguration(**vars(default_dataflow(problem, card)))
        widest = 1 << ((problem.n - 1).bit_length() - 1)
        if problem.n < CUTE_FITTED_FROM:
            return [replace(default, width=width).options() for width in (widest, widest // 2) if width >= TILE]
        choices = [(min(widest, 8192), True), (4096, True), (2048, False)]
        return [replace(default, width=width, fitted=fitted).options() for width, fitted in dict.fromkeys(choices)]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for a candidate, or for any other options of the family `panels`."""
        chosen = configure(options, PanelsConfiguration(**vars(default_dataflow(problem, card))))
        dataflow = dataflow_for(problem, card, chosen)
        widths = fitted_widths(dataflow, chosen.width, cute_rates) if chosen.fitted else chosen.width
        plan = panels_plan("cute", dataflow, widths, lambda update: cute_launch(update, card))
        return replace(plan, workspace_bytes=plan.workspace_bytes + card.multiprocessors * CuteTiling.MAP_BYTES)


# ======================================================================================================================
# fastchol.engines.mathdx.kernels
#
# Numba kernels around cuSolverDx and cuBLASDx. Each function here imports them and returns code for Numba to compile.
#
# A block copies square tiles into shared memory, calls the library on them, and copies the result out. Tiles that reach
# past n are filled up with the identity, so one compiled size serves many n. Blocks never wait for each other.
# ======================================================================================================================

@dataclass(frozen=True)
class DxLayout:
    """What a kernel is compiled for."""

    dtype: str
    size: int  # a tile's rows, and its columns
    threads: int
    matrices: int = 1  # tiles that the one-block kernel factors together

    @property
    def stride(self) -> int:
        """Entries from a row of a tile to the next: odd, so that a column touches every bank."""
        return self.size | 1

    @property
    def operand_stride(self) -> int:
        """The same for a product's operands, whose rows start on 16 bytes."""
        return self.size + 4

    @property
    def entry_bytes(self) -> int:
        """The size of one number."""
        return 4 if self.dtype == "float32" else 8


def dx_tile_loader(layout: DxLayout, stride: int) -> Any:
    """`load(tile, matrix, start, n, top, left)` reads no entry above the diagonal of the matrix at `matrix[start]`."""
    import numpy
    from numba import cuda

    size, threads, real, index = layout.size, layout.threads, getattr(numpy, layout.dtype), numpy.int32
    depth = min(16, -(-size * size // threads))  # loads that a thread has in flight

    def load(tile: Any, matrix: Any, start: Any, n: Any, top: Any, left: Any) -> None:
        held = cuda.local.array(depth, real)
        for first in range(0, size * size, depth * threads):
            for turn in range(depth):
                at = numpy.uint32(first + turn * threads + cuda.threadIdx.x)
                r, c = index(top + at // numpy.uint32(size)), index(left + at % numpy.uint32(size))
                held[turn] = real(r == c)
                if (c <= r) & (r < index(n)) & (at < size * size):
                    held[turn] = matrix[start + index(r * n + c)]
            for turn in range(depth):
                at = numpy.uint32(first + turn * threads + cuda.threadIdx.x)
                if at < size * size:
                    tile[numpy.uint32(at // numpy.uint32(size) * stride + at % numpy.uint32(size))] = held[turn]

    return cuda.jit(load, device=True, forceinline=True)


def dx_tile_storer(layout: DxLayout) -> Any:
    """`store(tile, matrix, start, n, top, left, failed)` writes zeros above the diagonal.

    `failed` is POTRF's `info`. If it is not 0, that column of the tile (counted from 1) and those after it become NaN.
    """
    import numpy
    from numba import cuda

    size, stride, threads = layout.size, layout.stride, layout.threads
    real, index = getattr(numpy, layout.dtype), numpy.int32

    def store(tile: Any, matrix: Any, start: Any, n: Any, top: Any, left: Any, failed: Any) -> None:
        for first in range(0, size * size, threads):
            at = numpy.uint32(first + cuda.threadIdx.x)
            row, column = at // numpy.uint32(size), at % numpy.uint32(size)
            r, c = index(top + row), index(left + column)
            if (r < index(n)) & (c < index(n)) & (at < size * size):
                value = tile[numpy.uint32(row * stride + column)]
                # POTRF does not report a pivot of exactly zero in a tile's last column.
                if (column >= numpy.uint32(failed - 1)) | ((r == c) & (value == real(0))):
                    value = real(math.nan)
                matrix[start + index(r * n + c)] = value if c <= r else real(0)

    return cuda.jit(store, device=True, forceinline=True)


def dx_potrf(layout: DxLayout, target: Any) -> Any:
    """cuSolverDx's factorization of `layout.matrices` tiles."""
    import numpy
    from nvmath.device import CholeskySolver

    return CholeskySolver(
        size=(layout.size, layout.size),
        precision=getattr(numpy, layout.dtype),
        execution="Block",
        fill_mode="lower",
        sm=target,
        arrangement=("row_major", "row_major"),
        batches_per_block=layout.matrices,
        leading_dimensions=(layout.stride, layout.stride),
        block_dim=(layout.threads, 1, 1),
    )


def dx_block_kernel(layout: DxLayout, target: Any) -> Any:
    """A block factors `layout.matrices` whole matrices."""
    import numpy
    from numba import cuda

    load, store, potrf = dx_tile_loader(layout, layout.stride), dx_tile_storer(layout), dx_potrf(layout, target)
    matrices, area, real = layout.matrices, layout.size * layout.stride, getattr(numpy, layout.dtype)
    info_at = matrices * area * layout.entry_bytes // 4

    def kernel(source: Any, output: Any, batch: Any, n: Any) -> None:
        tiles = cuda.shared.array(0, real, alignment=16)
        info = cuda.shared.array(0, numpy.int32)[info_at:]
        first = cuda.blockIdx.x * matrices
        for each in range(matrices):
            load(tiles[each * area :], source, (first + each) * n * n, n if first + each < batch else 0, 0, 0)
        cuda.syncthreads()
        potrf.factorize(tiles, info)
        cuda.syncthreads()
        for each in range(matrices):
            if first + each < batch:
                store(tiles[each * area :], output, (first + each) * n * n, n, 0, 0, info[each])

    return kernel


def dx_update_kernel(layout: DxLayout, target: Any) -> Any:
    """A block subtracts the columns of tile `step - 1` from one lower tile at or after `step`.

    The first `batch` blocks have the diagonal tile `step`, and go on to factor it while the others update. At step 0
    they are the only ones, and there is nothing to subtract.
    """
    import numpy
    from numba import cuda
    from nvmath.device import Matmul

    size, stride, wide, real = layout.size, layout.stride, layout.operand_stride, getattr(numpy, layout.dtype)
    load, load_operand = dx_tile_loader(layout, stride), dx_tile_loader(layout, wide)
    store, potrf = dx_tile_storer(layout), dx_potrf(layout, target)
    gemm = Matmul(
        (size, size, size),
        real,
        "real",
        sm=target,
        block_size=layout.threads,
        static_block_dim=True,
        arrangement=("row_major", "col_major", "row_major"),
        leading_dimension=(wide, wide, stride),
        alignment=(16, 16, layout.entry_bytes),
    )
    info_at = size * (2 * wide + stride) * layout.entry_bytes // 4

    def kernel(source: Any, output: Any, batch: Any, n: Any, step: Any, others: Any) -> None:
        rows = cuda.shared.array(0, real, alignment=16)
        columns, tile = rows[size * wide :], rows[2 * size * wide :]
        info = cuda.shared.array(0, numpy.int32)[info_at:]
        matrix, place = numpy.uint32(cuda.blockIdx.x), numpy.uint32(0)
        if matrix >= batch:
            later = numpy.uint32(matrix - batch)
            matrix, place = later // numpy.uint32(others), numpy.uint32(later % numpy.uint32(others) + 1)
        # Tiles are numbered row by row through the triangle; `i` is the row of number `place`.
        i = numpy.int32((math.sqrt(numpy.float32(8 * place + 2)) - numpy.float32(1)) * numpy.float32(0.5))
        top, left, start = size * (step + i), size * (step + place - (i * (i + 1) >> 1)), matrix * n * n
        load(tile, source, start, n, top, left)
        if step > 0:
            load_operand(rows, output, start, n, top, size * (step - 1))
            load_operand(columns, output, start, n, left, size * (step - 1))
            cuda.syncthreads()
            gemm.execute(real(-1), rows, columns, real(1), tile)
        cuda.syncthreads()
        failed = 0
        if place == 0:
            potrf.factorize(tile, info)
            cuda.syncthreads()
            failed = info[0]
        store(tile, output, start, n, top, left, failed)

    return kernel


def dx_solve_kernel(layout: DxLayout, target: Any) -> Any:
    """A block solves one of the `below` tiles under the diagonal tile `step`, and zeroes its mirror image."""
    import numpy
    from numba import cuda
    from nvmath.device import TriangularSolver

    size, stride, real = layout.size, layout.stride, getattr(numpy, layout.dtype)
    load, store = dx_tile_loader(layout, stride), dx_tile_storer(layout)
    trsm = TriangularSolver(
        size=(size, size),
        precision=real,
        execution="Block",
        side="right",
        fill_mode="lower",
        diag="non_unit",
        transpose_mode="transposed",
        sm=target,
        arrangement=("row_major", "row_major"),
        leading_dimensions=(stride, stride),
        block_dim=(layout.threads, 1, 1),
    )

    def kernel(source: Any, output: Any, n: Any, step: Any, below: Any) -> None:
        diagonal = cuda.shared.array(0, real, alignment=16)
        tile = diagonal[size * stride :]
        block = numpy.uint32(cuda.blockIdx.x)
        start, left = block // numpy.uint32(below) * n * n, size * step
        top = left + size * (block % numpy.uint32(below) + 1)
        load(diagonal, output, start, n, left, left)
        load(tile, source, start, n, top, left)
        cuda.syncthreads()
        trsm.solve(diagonal, tile)
        cuda.syncthreads()
        store(tile, output, start, n, top, left, 0)
        store(tile, output, start, n, left, top, 0)

    return kernel


# ======================================================================================================================
# fastchol.engines.mathdx.build
#
# Compiles the MathDx engine's kernels to cubins, behind the on-disk cache. Needs a CUDA driver, but no GPU.
# ======================================================================================================================

_DX_PACKAGES = ("nvmath-python", "numba-cuda", "nvidia-libmathdx-cu13", "nvidia-libmathdx-cu12", "nvidia-nvjitlink")
_DX_KERNELS = {"block": dx_block_kernel, "update": dx_update_kernel, "solve": dx_solve_kernel}


@contextlib.contextmanager
def _dx_compiling_for(target: Any) -> Iterator[None]:
    """Numba and nvmath ask the current GPU what to compile for. While this holds Numba's lock, `target` answers."""
    from unittest import mock

    from numba.cuda.core.compiler_lock import global_compiler_lock
    from nvmath.device import CodeType

    device = SimpleNamespace(compute_capability=(target.major, target.minor))
    code_type = CodeType("lto", target)
    with (
        global_compiler_lock,
        mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device),
        mock.patch("nvmath.device.cublasdx_numba.get_default_code_type", lambda: code_type),
        mock.patch("nvmath.device.cusolverdx_numba.get_default_code_type", lambda: code_type),
    ):
        yield


def _dx_compile(name: str, layout: DxLayout, architecture: str, line_info: bool) -> bytes:
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba import cuda, types
    from nvmath.device import ComputeCapability

    major, minor = divmod(int(architecture.removeprefix("sm_").removesuffix("a")), 10)
    target = ComputeCapability(major, minor, "a" if architecture.endswith("a") else "")
    with _dx_compiling_for(target):
        kernel = _DX_KERNELS[name](layout, target)
        pointer = types.CPointer(getattr(types, layout.dtype))
        numbers = [types.int64] * (len(inspect.signature(kernel).parameters) - 2)
        (own, *libraries), _ = cuda.compile_all(
            kernel,
            types.void(pointer, pointer, *numbers),
            device=False,
            cc=(major, minor),
            abi="numba",
            abi_info={"abi_name": f"mathdx_{name}"},
            output="ltoir",
            launch_bounds=layout.threads,
        )
    parts = [ObjectCode.from_ltoir(own)]
    for library in libraries:
        wrap = ObjectCode.from_fatbin if isinstance(library, cuda.Fatbin) else ObjectCode.from_ltoir
        parts.append(wrap(library.data))
    # Only the linker is asked for line info: Numba's does not link with the libraries'.
    linking = LinkerOptions(
        arch=architecture, link_time_optimization=True, optimize_unused_variables=True, lineinfo=line_info or None
    )
    return bytes(Linker(*parts, options=linking).link("cubin").code)


@functools.cache
def _dx_source() -> str:
    functions: tuple[Any, ...] = (dx_tile_loader, dx_tile_storer, dx_potrf, *_DX_KERNELS.values(), _dx_compile)
    return "".join(map(inspect.getsource, functions))


@dataclass(frozen=True)
class MathdxKernel:
    """The kernel `block`, `update` or `solve` for one layout."""

    name: str
    layout: DxLayout

    @property
    def entry(self) -> str:
        """The function's name in the cubin."""
        return f"mathdx_{self.name}"

    def build(self, architecture: str) -> bytes:
        """The cubin. The compilers are imported only if the cache lacks it."""
        recipe = (self, self.layout.stride, self.layout.operand_stride, architecture, _dx_source())
        compilers = installed_versions(*_DX_PACKAGES)
        return cached_cubin(self.entry, recipe, compilers, functools.partial(self._compile, architecture))

    def _compile(self, architecture: str, line_info: bool = False) -> bytes:
        try:
            return _dx_compile(self.name, self.layout, architecture, line_info)
        except ImportError as error:
            raise BuildError(f"the MathDx engine needs the extra fastchol[mathdx]: {error}") from error
        except Exception as error:  # Numba, nvmath and cuda.core share no base class
            needs = "it needs an NVIDIA driver and the versions in fastchol[mathdx]"
            raise BuildError(f"cannot compile {self} for {architecture} ({needs}): {error}") from error


# ======================================================================================================================
# fastchol.engines.mathdx.engine
#
# The Numba/MathDx engine: one block a matrix while it fits shared memory, and a chain of tile kernels beyond.
# ======================================================================================================================

DX_LARGEST_N = 2048  # here torch is already as fast on a single matrix
# For each compiled size, the threads and matrices of a block. With 128 threads, size 128 takes 30 times as long.
_DX_BLOCKS = {8: (64, 16), 16: (128, 8), 32: (128, 4), 64: (128, 1), 96: (256, 1), 128: (256, 1), 160: (512, 1)}
_DX_BLOCK_WINS_UP_TO = {"float32": 160, "float64": 96}


@dataclass(frozen=True)
class DxBlockConfiguration(Configuration):
    """Whole matrices in shared memory. Their size decides everything."""

    family = "block"


@dataclass(frozen=True)
class DxTiledConfiguration(Configuration):
    """A chain of tile kernels. The card's shared memory decides the tile."""

    family = "tiled"


def _dx_block_bytes(layout: DxLayout) -> int:
    return layout.matrices * (layout.size * layout.stride * layout.entry_bytes + 4)


def _dx_update_bytes(layout: DxLayout) -> int:
    return layout.size * (2 * layout.operand_stride + layout.stride) * layout.entry_bytes + 4


def _dx_block_layout(problem: Problem, card: Card) -> DxLayout | None:
    """The smallest compiled size that holds the matrix. The last is the largest that fits the card."""
    layouts = [DxLayout(problem.dtype, size, *block) for size, block in _DX_BLOCKS.items()]
    largest = math.isqrt(card.shared_bytes // layouts[0].entry_bytes)
    layouts += [DxLayout(problem.dtype, size, 1024) for size in (largest, largest - 1)]
    return next(
        (each for each in layouts if each.size >= problem.n and _dx_block_bytes(each) <= card.shared_bytes), None
    )


def _dx_block_plan(problem: Problem, layout: DxLayout) -> Plan:
    kernel, blocks = MathdxKernel("block", layout), -(-problem.batch // layout.matrices)
    arguments = {"source": INPUT, "output": OUTPUT, "batch": problem.batch, "n": problem.n}
    launch = Launch(kernel, blocks, layout.threads, _dx_block_bytes(layout), arguments)
    return Plan("mathdx/block", (launch,), (problem.matrices,), (problem.matrices,))


def _dx_tiled_plan(problem: Problem, card: Card) -> Plan:
    """Right-looking, in place in the output: two launches for each column of tiles."""
    layout = DxLayout(problem.dtype, 64, 256)
    if _dx_update_bytes(layout) > card.shared_bytes:
        layout = DxLayout(problem.dtype, 32, 128)
    batch, n, tiles = problem.batch, problem.n, -(-problem.n // layout.size)
    update, solve = MathdxKernel("update", layout), MathdxKernel("solve", layout)
    solve_bytes = 2 * layout.size * layout.stride * layout.entry_bytes
    launches = []
    for step in range(tiles):
        below = tiles - step - 1
        others = below * (below + 3) // 2 if step else 0
        # The update at step 1 is the first to touch most tiles, so it reads the input: there is no copy pass.
        source = INPUT if step <= 1 else OUTPUT
        updating = {"source": source, "output": OUTPUT, "batch": batch, "n": n, "step": step, "others": others}
        launches.append(Launch(update, batch * (1 + others), layout.threads, _dx_update_bytes(layout), updating))
        if below:
            solving = {"source": OUTPUT if step else INPUT, "output": OUTPUT, "n": n, "step": step, "below": below}
            launches.append(Launch(solve, batch * below, layout.threads, solve_bytes, solving))
    return Plan("mathdx/tiled", tuple(launches), (problem.matrices,), (problem.matrices,))


class MathdxEngine:
    """float32 and float64 up to n = 2048, always in full precision, on the cards that MathDx knows."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        known = (7, 5) <= card.capability <= (12, 1)
        if not known or problem.dtype not in _DX_BLOCK_WINS_UP_TO or problem.n > DX_LARGEST_N:
            return []
        families: list[Configuration] = [DxTiledConfiguration()] if problem.n > 64 else []
        if _dx_block_layout(problem, card):
            families.insert(0 if problem.n <= _DX_BLOCK_WINS_UP_TO[problem.dtype] else 1, DxBlockConfiguration())
        return [family.options() for family in families]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for the family `block` or `tiled`."""
        layout = _dx_block_layout(problem, card)
        chosen = configure(options, DxTiledConfiguration(), *([DxBlockConfiguration()] if layout else []))
        if layout and isinstance(chosen, DxBlockConfiguration):
            return _dx_block_plan(problem, layout)
        return _dx_tiled_plan(problem, card)


# ======================================================================================================================
# fastchol.engines.operations
#
# The package's other operations are left out.
# ======================================================================================================================

OTHER_OPERATIONS: dict[str, dict[str, Engine]] = {}


# ======================================================================================================================
# fastchol.engines.triton.toolchain
#
# Triton as an offline compiler. Its cubins are cached and launched like any other kernel's.
#
# Kernels are plain functions written against the `tl` below, so that importing them does not import Triton.
# ======================================================================================================================

# Enough of `triton.language` for annotations. The compiler sees the real module in its place.
tl: Any = SimpleNamespace(tensor="tensor", constexpr="constexpr", tuple="tuple")

DESCRIPTOR_BYTES = 128
DEVICE_FUNCTIONS: dict[str, Callable[..., Any]] = {}

_TRITON_LOCK = threading.Lock()  # its settings are global

_DeviceFunction = TypeVar("_DeviceFunction", bound=Callable[..., Any])


def device_function(function: _DeviceFunction) -> _DeviceFunction:
    """Stands where `@triton.jit` would. The function may use `tl` and other such functions, but no other global."""
    DEVICE_FUNCTIONS[function.__name__] = function
    return function


def matrix_types(aligned: bool) -> tuple[str, str]:
    """The types of a pointer to matrices and of their order, with the promises that allow 16-byte accesses."""
    return ("*fp32:16", "i64:4") if aligned else ("*fp32", "i64")


def _load_triton() -> Any:
    try:
        import triton
    except ImportError as error:
        raise BuildError(f"the Triton engine needs triton, as in the extra fastchol[triton] ({error})") from error
    return triton


def triton_version() -> str | None:
    """The installed release. Triton is imported only if it came under another name, as in torch's nightly builds."""
    if importlib.util.find_spec("triton") is None:
        return None
    return installed_versions("triton") or str(_load_triton().__version__)


@contextlib.contextmanager
def _usable_triton_cache(triton: Any) -> Iterator[None]:
    """Triton cannot compile without a cache of its own. Where that cannot be written, it gets a temporary one."""
    with _TRITON_LOCK:
        folder = Path(triton.knobs.cache.dir)  # it starts with "~" for a user with no home
        if not str(folder).startswith("~") and can_write_in(folder):
            yield
            return
        with tempfile.TemporaryDirectory() as scratch, triton.knobs.cache.scope():
            triton.knobs.cache.dir = scratch
            yield


@functools.cache
def _device_source() -> str:
    """It is the same in the package and in the bundle."""
    return "".join(inspect.getsource(function) for _, function in sorted(DEVICE_FUNCTIONS.items()))


def _jit_function(name: str) -> Any:
    """A device function as `triton.jit` would make it, but with the real `tl` and the other such functions in scope."""
    triton = _load_triton()
    scope: dict[str, Any] = {"tl": triton.language}

    class Scoped(triton.JITFunction):  # type: ignore[misc, name-defined]
        cache_key = hashlib.sha256((name + _device_source()).encode()).hexdigest()

        def get_capture_scope(self) -> dict[str, Any]:
            return scope

    scope.update((key, Scoped(function)) for key, function in DEVICE_FUNCTIONS.items())
    return scope[name]


@dataclass(frozen=True)
class TritonKernel:
    """One specialisation of a kernel.

    A plan is made before anything is compiled, so it states what a block may use, and a build that needs more fails.
    """

    function: Callable[..., None]
    types: tuple[str, ...]  # of the run-time arguments, all 64 bits wide; "i64:4" promises a multiple of 4
    constants: tuple[tuple[str, float], ...]
    warps: int
    stages: int
    shared_bytes: int
    descriptors: int = 0  # tensor descriptors, which each block builds in global scratch memory

    @property
    def entry(self) -> str:
        """The function's name in the cubin."""
        return self.function.__name__

    def launch(self, blocks: int, scratch: Argument = 0, **arguments: Argument) -> Launch:
        """Triton appends two arguments of its own: the descriptors' scratch memory, and its profiler's."""
        return Launch(self, blocks, 32 * self.warps, self.shared_bytes, {**arguments, "scratch": scratch, "profile": 0})

    def build(self, architecture: str) -> bytes:
        """The cubin, from the cache if it is there. Triton is imported only if it is not."""
        settings = [value for name, value in vars(self).items() if name != "function"]
        recipe = (architecture, self.entry, settings, _device_source())
        # Triton's cubins always have line info.
        return cached_cubin(self.entry, recipe, triton_version(), lambda _: self.compile(architecture).asm["cubin"])

    def compile(self, architecture: str) -> Any:
        """Triton's compiled kernel, with its PTX and metadata. Needs no GPU."""
        triton = _load_triton()
        function = _jit_function(self.entry)
        kinds = [kind.partition(":") for kind in self.types]
        signature = dict.fromkeys(function.arg_names, "constexpr")
        signature.update(zip(function.arg_names, (kind for kind, _, _ in kinds), strict=False))
        hints = {(i,): [["tt.divisibility", int(factor)]] for i, (_, _, factor) in enumerate(kinds) if factor}
        source = triton.compiler.ASTSource(function, signature, dict(self.constants), hints)
        capability = int(architecture.removeprefix("sm_").removesuffix("a"))
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        what = f"{self.entry} {dict(self.constants)} for {architecture} with Triton {triton.__version__}"
        try:
            with _usable_triton_cache(triton):
                compiled = triton.compile(source, target, {"num_warps": self.warps, "num_stages": self.stages})
        except (triton.TritonError, RuntimeError, OSError) as error:
            raise BuildError(f"{what}: {error}") from error
        used = compiled.metadata
        for name, needed, planned in (
            ("warps", used.num_warps, self.warps),
            ("bytes of shared memory", used.shared, self.shared_bytes),
            ("bytes of scratch memory", used.global_scratch_size, DESCRIPTOR_BYTES * self.descriptors),
            ("bytes for the profiler", used.profile_scratch_size, 0),
        ):
            if needed > planned:
                raise BuildError(f"{what} needs {needed} {name}, and its plan gives it {planned}")
        return compiled


# ======================================================================================================================
# fastchol.engines.triton.update
#
# The product over a lower trapezoid (see `Update`): wgmma on Hopper and tcgen05 on Blackwell, from one source.
#
# Persistent blocks take the tiles that reach the lower triangle, row by row, so that the blocks of a wave share their
# operands in L2. No block waits for another, and each entry is summed by one block in one order.
# ======================================================================================================================

_MOST_RESIDENT = 3


@device_function
def load_diagonal(matrix: tl.tensor, n: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """These diagonal entries, and ones past the matrix's end."""
    return tl.load(matrix + indices * (n + 1), indices < n, 1.0)


@device_function
def scales_for(diagonal: tl.tensor) -> tl.tensor:
    """The powers of two that bring diagonal entries into [2^28, 2^30), applied to row and column alike."""
    exponent = (diagonal.to(tl.int32, bitcast=True) >> 23) & 255
    return ((205 - ((exponent + 1) >> 1)) << 23).to(tl.float32, bitcast=True)


@device_function
def diagonal_scales(matrix: tl.tensor, n: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """The same for these places on a matrix's diagonal."""
    return scales_for(load_diagonal(matrix, n, indices))


@device_function
def load_lower(matrix: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor, POLICY: tl.constexpr) -> tl.tensor:
    """A tile with anything above the diagonal. Columns are masked in fours, which keeps the loads 16 bytes wide."""
    wanted = (rows < n)[:, None] & (columns < n)[None, :] & (columns[None, :] < (rows // 4 * 4 + 4)[:, None])
    return tl.load(matrix + rows[:, None] * n + columns[None, :], wanted, 0.0, eviction_policy=POLICY)


@device_function
def load_scaled(matrix: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile of the input, scaled. It is read once, so it should not push the operands out of L2."""
    tile = load_lower(matrix, n, rows, columns, "evict_first")
    return tile * diagonal_scales(matrix, n, rows)[:, None] * diagonal_scales(matrix, n, columns)[None, :]


@device_function
def column_halves(tile: tl.tensor) -> tl.tuple:
    """The left and the right half of a tile."""
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@device_function
def column_quarters(tile: tl.tensor) -> tl.tuple:
    """The same twice."""
    halves = column_halves(tile)
    return column_halves(halves[0]) + column_halves(halves[1])


@device_function
def trapezoid_corner(
    place: tl.tensor, first: tl.tensor, end: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The first row and column of the tile at that place in one matrix's order."""
    across = (end.to(tl.int32) - first + COLUMNS - 1) // COLUMNS
    # Rows of tiles come in groups of COLUMNS // ROWS, each a tile longer than the last until they span the panel.
    length = tl.minimum((tl.sqrt(place // (COLUMNS // ROWS) * 2.0 + 1.0) + 0.5).to(tl.int32), across)
    place -= COLUMNS // ROWS * (length * (length - 1) // 2)
    return first + (length - 1) * COLUMNS + place // length * ROWS, first + place % length * COLUMNS


@device_function
def trapezoid_update(
    source: tl.tensor,
    target: tl.tensor,
    operands: tl.tensor,
    batch: tl.tensor,
    n: tl.tensor,
    padded: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    tiles: tl.tensor,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ENLARGED: tl.constexpr,
) -> None:
    """`tiles` is their number in one matrix. COLUMNS is a multiple of ROWS."""
    batch, plane, first, tiles = batch.to(tl.int32), padded.to(tl.int32), first.to(tl.int32), tiles.to(tl.int32)
    lefts = tl.make_tensor_descriptor(operands, [batch * PARTS * plane, plane], [padded, 1], [ROWS, DEPTH])
    rights = tl.make_tensor_descriptor(operands, [batch * PARTS * plane, plane], [padded, 1], [COLUMNS, DEPTH])
    for ticket in range(tl.program_id(0), batch * tiles, tl.num_programs(0)):
        member = ticket // tiles
        top, left = trapezoid_corner(ticket % tiles, first, end, ROWS, COLUMNS)
        rows, matrix, base = top + tl.arange(0, ROWS), source + member * n * n, member * PARTS * plane
        product = tl.full([ROWS, COLUMNS], 0, tl.float32)
        if PARTS == 1:
            for k in range(0, first, DEPTH):
                product = tl.dot(lefts.load([base + top, k]), rights.load([base + left, k]).T, product)
            # The registers cannot hold the input's tile beside the product.
            halves = column_halves(product)
            pieces = column_halves(halves[0]) + column_halves(halves[1])
        else:
            # Tensor cores truncate as they add, so every three steps (low·high, high·low, high·high) are added in
            # fp32. One `dot` a step keeps Blackwell's accumulator in tensor memory, which a chain of three does not.
            total = load_scaled(matrix, n, rows, left + tl.arange(0, COLUMNS))
            rest = product  # as in laps.cuh, so that a large entry loses no faint updates
            for step in range(0, 3 * (first // DEPTH)):
                depth, term = step // 3 * DEPTH, step % 3
                one = lefts.load([base + tl.where(term == 0, plane, 0) + top, depth])
                other = rights.load([base + tl.where(term == 1, plane, 0) + left, depth])
                product = tl.dot(one, other.T, product)
                if term == 2:
                    inexact = (product.to(tl.int32, bitcast=True) & 7) != 0
                    rest = tl.fma(product, tl.where(inexact, -ENLARGED, -1.0), rest)
                    product = tl.full([ROWS, COLUMNS], 0, tl.float32)
                    if depth % 1024 == 0:
                        whole = total + rest
                        total, rest = whole, rest + (total - whole)
            pieces = (total + rest,)
        for index in tl.static_range(len(pieces)):
            piece = pieces[index]
            columns = left + index * piece.shape[1] + tl.arange(0, piece.shape[1])
            if PARTS == 1:
                piece = load_scaled(matrix, n, rows, columns) - piece
            inside = (rows < n)[:, None] & (columns < end)[None, :]
            tl.store(target + member * n * n + rows[:, None] * n + columns[None, :], piece, inside)


@dataclass(frozen=True)
class UpdateTiling:
    """A block's tile, and how many steps of 64 in depth it has in flight."""

    rows: int
    columns: int
    warps: int
    stages: int
    staged_tile: bool = False  # on Blackwell, the input's tile changes layout through shared memory beside the stages
    depth: int = 64

    @property
    def shared_bytes(self) -> int:
        """What a block may use."""
        stage, tile = 2 * (self.rows + self.columns) * self.depth, 4 * self.rows * self.columns
        return self.stages * stage + self.staged_tile * tile + 1024

    def count(self, rows: int, columns: int) -> int:
        """How many tiles of such a trapezoid reach its lower triangle."""
        down, across = -(-rows // self.rows), -(-columns // self.columns)
        return down * across - self.columns // self.rows * across * (across - 1) // 2


def has_wide_products(card: Card) -> bool:
    """Whether `tl.dot` becomes wgmma or tcgen05. These cards also have the shared memory for large tiles."""
    return card.capability[0] in (9, 10, 11)


def wide_tiling(card: Card, parts: int) -> UpdateTiling:
    """The largest tiles, for a card that `has_wide_products`."""
    blackwell = card.capability[0] in (10, 11)
    if parts == 2:
        return UpdateTiling(128, 128, 8, 5 if blackwell else 6, staged_tile=blackwell)
    # Blackwell's tensor cores empty a stage in half the time.
    return UpdateTiling(128, 256, 8, 4 if blackwell else 3)


def _tiling_for(update: Update, card: Card) -> UpdateTiling:
    """In full precision, small tiles where wide ones would leave a quarter of the card idle."""
    wide = wide_tiling(card, update.parts)
    tiles = update.batch * wide.count(update.n - update.first, update.end - update.first)
    if update.parts == 1 or (has_wide_products(card) and 4 * tiles >= 3 * card.multiprocessors):
        return wide
    return UpdateTiling(64, 64, 4, 3 if wide.staged_tile or card.capability < (8, 0) else 4, wide.staged_tile)


def update_scratch_bytes(card: Card) -> int:
    """What an update needs in the workspace, just after the operands."""
    return _MOST_RESIDENT * card.multiprocessors * 2 * DESCRIPTOR_BYTES


def update_launch(update: Update, card: Card) -> Launch:
    """The launch for one update. Its `first` need only be a multiple of 64, and its `padded` of 32."""
    batch, n, parts, padded = update.batch, update.n, update.parts, update.padded
    tiling = _tiling_for(update, card)
    floats, length = matrix_types(update.aligned)
    kernel = TritonKernel(
        trapezoid_update,
        (floats, floats, "*fp16:16", "i64", length, "i64:32", "i64:64", length, "i64"),
        (
            ("PARTS", parts),
            ("ROWS", tiling.rows),
            ("COLUMNS", tiling.columns),
            ("DEPTH", tiling.depth),
            ("ENLARGED", TRUNCATION),
        ),
        tiling.warps,
        tiling.stages,
        tiling.shared_bytes,
        descriptors=2,
    )
    tiles = tiling.count(n - update.first, update.end - update.first)
    blocks = min(batch * tiles, min(card.shared_bytes // tiling.shared_bytes, _MOST_RESIDENT) * card.multiprocessors)
    scratch = Address(Buffer.WORKSPACE, update.operands.offset + 2 * batch * parts * padded * padded)
    sizes = {"batch": batch, "n": n, "padded": padded, "first": update.first, "end": update.end, "tiles": tiles}
    return kernel.launch(blocks, scratch, source=INPUT, target=OUTPUT, operands=update.operands, **sizes)


# ======================================================================================================================
# fastchol.engines.triton.registers
#
# Elimination by one warp with a row in every lane, and the kernel for n <= 32 that is little else.
#
# A tile is taken apart into a tuple of columns. Triton then keeps each column in one register of every lane, and turns
# `tl.gather` into one shuffle.
# ======================================================================================================================

@device_function
def to_columns(tile: tl.tensor) -> tl.tuple:
    """The columns of a tile."""
    if tile.shape[1] == 1:
        columns: tl.tuple = (tile.reshape(tile.shape[0]),)
    else:
        first, second = column_halves(tile)
        columns = to_columns(first) + to_columns(second)
    return columns


@device_function
def from_columns(columns: tl.tuple) -> tl.tensor:
    """Undoes `to_columns`."""
    if len(columns) == 1:
        tile = columns[0][:, None]
    else:
        pairs = tl.join(from_columns(columns[::2]), from_columns(columns[1::2]))
        tile = pairs.reshape(pairs.shape[0], len(columns))
    return tile


@device_function
def divided(entries: tl.tensor, root: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """Rounded as a division is, from an approximate inverse: an exactly singular matrix must leave a pivot of zero."""
    quotient = entries * inverse
    return tl.fma(tl.fma(-quotient, root, entries), inverse, quotient)


@device_function
def eliminate_columns(square: tl.tuple, below: tl.tuple, origins: tl.tensor, DENORMALS: tl.constexpr) -> tl.tuple:
    """Factors the columns `square`, a multiple of eight, and solves the columns `below` against them.

    `origins` holds, for each lane, the lane with the first row of its matrix. Entries above the diagonal may hold
    anything, and so may trailing rows: neither reaches an earlier row.

    A loop cannot index registers, so each pivot shifts the columns by one, and every eighth drops the spent ones.
    """
    factor, solved = square[:0], below[:0]
    for start in tl.static_range(0, len(square), 8):
        done, done_below = square[:8], below[:8]
        for j in range(start, start + 8):
            pivot = tl.gather(square[0], origins + j, 0)
            inverse = tl.rsqrt(pivot)
            if DENORMALS:  # which that instruction takes for zero
                inverse = tl.where(pivot < 2.0**-100, tl.rsqrt(pivot * 2.0**64) * 2.0**32, inverse)
            root = pivot * inverse
            root = tl.fma(tl.fma(-root, root, pivot), 0.5 * inverse, root)
            column, column_below = divided(square[0], root, inverse), divided(below[0], root, inverse)
            rest, rest_below = square[:0], below[:0]
            for k in tl.static_range(1, len(square)):
                multiplier = tl.gather(column, (origins + (j + k)) & 31, 0)
                rest += (square[k] - column * multiplier,)
                rest_below += (below[k] - column_below * multiplier,)
            square, below = rest + (column,), rest_below + (column_below,)  # noqa: RUF005 (Triton has no stars)
            done, done_below = done[1:] + (column,), done_below[1:] + (column_below,)  # noqa: RUF005
        factor, solved = factor + done, solved + done_below
        square, below = square[:-8], below[:-8]
    return factor, solved


@device_function
def factor_in_registers(
    source: tl.tensor, target: tl.tensor, batch: tl.tensor, n: tl.tensor, SIZE: tl.constexpr
) -> None:
    """For n <= SIZE: a block is one warp, and holds 32 // SIZE matrices."""
    lanes, columns = tl.arange(0, 32), tl.arange(0, SIZE)[None, :]
    members, rows = tl.program_id(0).to(tl.int64) * (32 // SIZE) + lanes // SIZE, lanes % SIZE
    places = ((members * n + rows) * n)[:, None] + columns
    inside = ((members < batch) & (rows < n))[:, None] & (columns < n)
    square = to_columns(tl.load(source + places, inside & (columns < (rows // 4 * 4 + 4)[:, None]), 0.0))
    factor = eliminate_columns(square, square, lanes - rows, True)[0]  # the unused solve costs nothing
    tl.store(target + places, tl.where(columns <= rows[:, None], from_columns(factor), 0.0), inside)


@dataclass(frozen=True)
class TritonRegistersConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "registers"


def triton_registers_plan(problem: Problem) -> Plan:
    """For n <= 32, in one launch."""
    batch, n = problem.batch, problem.n
    size = 8 if n <= 8 else 16 if n <= 16 else 32
    floats, length = matrix_types(problem.aligned and n % 4 == 0)
    kernel = TritonKernel(factor_in_registers, (floats, floats, "i64", length), (("SIZE", size),), 1, 1, 4096)
    launch = kernel.launch(-(-batch * size // 32), source=INPUT, target=OUTPUT, batch=batch, n=n)
    return Plan("triton/registers", (launch,), (problem.matrices,), (problem.matrices,))


# ======================================================================================================================
# fastchol.engines.triton.blocked
#
# A whole factorization in Triton, left-looking at two levels and always in full precision.
#
# `trapezoid_update` brings a panel up to date, and one launch factors each 32 of its columns. There a block is one warp.
# It solves 32 rows, and factors the diagonal block for itself, so that no block waits for another. Since they all read
# that block, its factor stays in the workspace until the next step.
# ======================================================================================================================

@device_function
def split_product(high: tl.tensor, low: tl.tensor, other_high: tl.tensor, other_low: tl.tensor) -> tl.tensor:
    """Tensor cores truncate as they add: the small terms go first, and the caller adds up these products in fp32."""
    return tl.dot(high, other_high.T, tl.dot(high, other_low.T, tl.dot(low, other_high.T)))


@device_function
def factor_step(
    source: tl.tensor,
    updated: tl.tensor,
    target: tl.tensor,
    operands: tl.tensor,
    corners: tl.tensor,
    omitted: tl.tensor,
    n: tl.tensor,
    padded: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    strips: tl.tensor,
) -> None:
    """Factors 32 columns from `left`, in the panel that starts at `first`, with `strips` blocks for each matrix.

    `updated` is the input in the first panel, and after that the output, where the update has left the panel scaled.
    `corners` has two 32×32 slots for each matrix, which the steps use in turn. `omitted` has, for each row, the sum of
    the squares of its low parts, which the products leave out. The numerics are those of halves.cuh.
    """
    member, strip = (tl.program_id(0) // strips.to(tl.int32)).to(tl.int64), tl.program_id(0) % strips.to(tl.int32)
    source, updated, target = source + member * n * n, updated + member * n * n, target + member * n * n
    lanes, plane, last = tl.arange(0, 32), padded * padded, left + 32 >= n
    columns = left + lanes
    rows = columns + 32 * (strip + 1)
    present = (rows < n)[:, None]
    square = load_lower(updated, n, columns, columns, "")
    below = tl.load(updated + rows[:, None] * n + columns, present, 0.0)
    row_scales, column_scales = diagonal_scales(source, n, rows), diagonal_scales(source, n, columns)
    across = tl.where(first == 0, column_scales, 1.0)
    square = square * across[:, None] * across[None, :]
    below = below * tl.where(first == 0, row_scales, 1.0)[:, None] * across[None, :]

    # The last step has no rows below, and repeats its own so as to stay inside the operands.
    lefts = operands + member * 2 * plane + tl.where(last, columns, rows)[:, None] * padded
    rights = operands + member * 2 * plane + columns[:, None] * padded
    for start in range(first, left, 16):
        k = start + tl.arange(0, 16)
        high, low = tl.load(rights + k), tl.load(rights + k + plane)
        square -= split_product(high, low, high, low)
        below -= split_product(tl.load(lefts + k), tl.load(lefts + k + plane), high, low)
    omitted += member * padded
    square -= tl.where(lanes == lanes[:, None], tl.load(omitted + columns, left > 0, 0.0)[:, None], 0.0)

    factor, solved = eliminate_columns(to_columns(square), to_columns(below), tl.full([32], 0, tl.int32), False)
    below = from_columns(solved)
    rounded = below.to(tl.float16)
    rest = tl.fma(below, 0.15 * 2.0**-23, below - rounded.to(tl.float32))
    tl.store(lefts + columns, rounded, present)
    tl.store(lefts + columns + plane, rest.to(tl.float16), present)
    squares = tl.load(omitted + rows, (rows < n) & (left > 0), 0.0)
    for index in tl.static_range(32):
        low_part = solved[index] - solved[index].to(tl.float16).to(tl.float32)
        squares += low_part * low_part
    tl.store(omitted + rows, squares, rows < n)
    tl.store(target + rows[:, None] * n + columns, below * (1 / row_scales)[:, None], present)
    tl.store(target + columns[:, None] * n + rows, 0.0, (rows < n)[None, :])
    if strip == 0:
        square = tl.where(lanes <= lanes[:, None], from_columns(factor) * (1 / column_scales)[:, None], 0.0)
        slots, turn = corners + member * 2048 + lanes[:, None] * 32 + lanes, left // 32 % 2 * 1024
        corner = target + columns[:, None] * n + columns
        if left > 0:
            tl.store(corner - 32 * (n + 1), tl.load(slots + (1024 - turn)))
        if last:
            tl.store(corner, square, (columns < n)[:, None] & (columns < n))
        else:
            tl.store(slots + turn, square)


@dataclass(frozen=True)
class TritonBlockedConfiguration(Configuration):
    """How many columns a panel has."""

    family = "blocked"
    width: Annotated[int, range(64, (1 << 18) + 1, 64)] = 256


def triton_blocked_plan(problem: Problem, card: Card, width: int) -> Plan:
    """For any n, in panels of `width` columns, a multiple of 64."""
    batch, n = problem.batch, problem.n
    aligned, padded = problem.aligned and n % 4 == 0, -(-n // 32) * 32
    floats, length = matrix_types(aligned)
    types = (floats, floats, floats, "*fp16:16", "*fp32:16", "*fp32:16", length, "i64:32", "i64:32", "i64:32", "i64")
    step = TritonKernel(factor_step, types, (), 1, 3, 16384)
    corners = Address(Buffer.WORKSPACE)
    omitted = Address(Buffer.WORKSPACE, batch * 2 * 32 * 32 * 4)
    operands = Address(Buffer.WORKSPACE, omitted.offset + batch * padded * 4)
    scratch = {"operands": operands, "corners": corners, "omitted": omitted}
    launches = []
    for first in range(0, n, width):
        end = min(first + width, n)
        if first:
            launches.append(update_launch(Update(batch, n, first, end, padded, 2, operands, aligned), card))
        tensors = {"source": INPUT, "updated": OUTPUT if first else INPUT, "target": OUTPUT}
        for left in range(first, end, 32):
            strips = max(1, (padded - left) // 32 - 1)
            sizes = {"n": n, "padded": padded, "first": first, "left": left, "strips": strips}
            launches.append(step.launch(batch * strips, **tensors, **scratch, **sizes))
    workspace_bytes = operands.offset + 4 * batch * padded * padded + update_scratch_bytes(card)
    return Plan("triton/blocked", tuple(launches), (problem.matrices,), (problem.matrices,), workspace_bytes)


# ======================================================================================================================
# fastchol.engines.triton.engine
#
# The Triton engine: which of its three families serves a problem, and with which settings.
# ======================================================================================================================

TRITON_PANELS_ABOVE = 8192


def triton_rates(dataflow: Dataflow) -> UpdateRates:
    """The update, for the choice of panel widths."""
    tiling, deep_us = wide_tiling(dataflow.card, 1 if dataflow.fast else 2), 1.39 if dataflow.fast else 2.3
    return UpdateRates(tiling.count, dataflow.card.multiprocessors, deep_us, tiling.columns / 21, narrowest=6)


class TritonEngine:
    """float32, any batch and n, on Turing and later."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        n = problem.n
        if problem.dtype != "float32" or card.capability < (7, 5):
            return []
        if n <= 32:
            return [TritonRegistersConfiguration().options()]
        widths = (256,) if n <= 128 else (256, 128) if n < 8192 else (512, 256) if n <= 8192 else (512,)
        blocked = [TritonBlockedConfiguration(width).options() for width in widths]
        if n <= TRITON_PANELS_ABOVE or not has_wide_products(card):
            return blocked
        panels = PanelsConfiguration(**vars(default_dataflow(problem, card)))
        panels = replace(panels, band=min(panels.band, 2 if n <= 20480 else 3))  # a panel leans on its pivot chain more
        choices = ((8192, True), (4096, True), (2048, True), (2048, False))
        listed = [replace(panels, width=width, fitted=fitted) for width, fitted in choices]
        listed += [replace(listed[0], tensor_memory=True)] * card.is_like_b200
        return [*(each.options() for each in listed), *blocked]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for a candidate, or for any other options of a family."""
        families: list[Configuration] = [TritonBlockedConfiguration()]
        if problem.n <= 32:
            families.append(TritonRegistersConfiguration())
        if has_wide_products(card):
            families.append(PanelsConfiguration(**vars(default_dataflow(problem, card))))
        chosen = configure(options, *families)
        if isinstance(chosen, TritonBlockedConfiguration):
            return triton_blocked_plan(problem, card, chosen.width)
        if not isinstance(chosen, PanelsConfiguration):
            return triton_registers_plan(problem)
        dataflow = dataflow_for(problem, card, chosen)
        widths = fitted_widths(dataflow, chosen.width, triton_rates) if chosen.fitted else chosen.width
        plan = panels_plan("triton/panels", dataflow, widths, lambda update: update_launch(update, card))
        return replace(plan, workspace_bytes=plan.workspace_bytes + update_scratch_bytes(card))


# ======================================================================================================================
# fastchol.engines.triton.loose
#
# The precision `loose`: the panel route with 8-bit operands in its updates, for the leaderboard's largest matrices.
#
# The residual is a few percent, which only that contest's tolerance admits. No bound on it is proved. Instead a matrix
# is redone in full precision unless it suits in three ways:
#
# - The earlier panels add only weak correlations, so that no one entry can have a large error. The update checks that.
# - Its norm is far above its diagonal, so that a row needs a great many such errors to miss the tolerance.
# - The residual, computed for every row in a sample of the columns, is within the tolerance.
# ======================================================================================================================

LOOSE_FROM = 20480  # the tolerance admits it from 16384, but there fast precision is quicker on an H100
_SAMPLES = 128
_REDO_COUNT_AT, _REDO_MARKS_AT = 32, 128  # in the control words: see protocol.cuh


@dataclass(frozen=True)
class LooseLimits:
    """What suits. The ranked inputs have correlations under 1/20, and a norm 0.8·√n times their diagonal."""

    tolerance: float  # of the residual's sum along a row, as a share of the norm
    spread: int  # the norm must be so many times any diagonal entry
    weak: int = 16  # the earlier panels may add a correlation of up to 1 / weak


@device_function
def in_product_units(diagonal: tl.tensor) -> tl.tensor:
    """Diagonal entries once they are scaled, in the units of a product of 8-bit operands."""
    scales = scales_for(diagonal) * (1 / 128)
    return diagonal * scales * scales


@device_function
def loose_update(
    source: tl.tensor,
    target: tl.tensor,
    operands: tl.tensor,
    batch: tl.tensor,
    n: tl.tensor,
    padded: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WEAK: tl.constexpr,
) -> None:
    """`trapezoid_update` on operands in e4m3, divided by 128. Memory sets much of its pace, so `target` is in fp16: for
    each matrix the panel's whole tiles from row `first` on, divided by 2^15.

    A product that makes a correlation of more than 1 / WEAK becomes NaN. That reaches a pivot, which asks for the redo.
    """
    batch, plane, first, tiles = batch.to(tl.int32), padded.to(tl.int32), first.to(tl.int32), tiles.to(tl.int32)
    width = (end.to(tl.int32) - first + 127) // 128 * 128
    lefts = tl.make_tensor_descriptor(operands, [batch * plane, plane], [padded, 1], [ROWS, 128])
    rights = tl.make_tensor_descriptor(operands, [batch * plane, plane], [padded, 1], [COLUMNS, 128])
    for ticket in range(tl.program_id(0), batch * tiles, tl.num_programs(0)):
        member = ticket // tiles
        top, left = trapezoid_corner(ticket % tiles, first, end, ROWS, COLUMNS)
        rows, matrix, base = top + tl.arange(0, ROWS), source + member * n * n, member * plane
        # The diagonal's entries lie far apart, so they are fetched while the product runs.
        down = load_diagonal(matrix, n, rows)[:, None]
        across = load_diagonal(matrix, n, left + tl.arange(0, COLUMNS))[None, :]
        product = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for k in range(0, first, 128):
            product = tl.dot(lefts.load([base + top, k]), rights.load([base + left, k]).T, product)
        pieces, diagonals = column_quarters(product), column_quarters(across)
        lines = target + (member * (padded - first) + rows - first)[:, None] * width
        limits, row_scales = in_product_units(down) * (1 / (WEAK * WEAK)), scales_for(down) * (1 / 32768)
        for index in tl.static_range(len(pieces)):
            piece = pieces[index]
            columns = left + index * piece.shape[1] + tl.arange(0, piece.shape[1])
            strong = piece * piece > limits * in_product_units(diagonals[index])
            piece = tl.where(strong & (columns[None, :] < rows[:, None]), float("nan"), piece)
            given = load_lower(matrix, n, rows, columns, "evict_first") * scales_for(diagonals[index]) * row_scales
            piece = given - piece * (128 * 128 / 32768)
            tl.store(lines + (columns - first)[None, :], piece.to(tl.float16), (columns - first < width)[None, :])


@device_function
def sampled_rows(numbers: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """One of every `stride` rows, at places that follow no period. The last few may lie past the matrix's end."""
    return numbers * stride + (numbers * numbers * 7919 + numbers * 104729) // 64 % stride


@device_function
def slab_order(places: tl.tensor) -> tl.tensor:
    """The rows, or the columns, at these places in the dataflow kernel's slabs. See fragment.cuh and operand.cuh."""
    return places // 16 * 16 + places % 8 // 2 * 4 + places // 8 % 2 * 2 + places % 2


@device_function
def loose_gather(
    source: tl.tensor, factor: tl.tensor, samples: tl.tensor, n: tl.tensor, padded: tl.tensor, SAMPLES: tl.constexpr
) -> None:
    """A block copies one sampled row of the factor, scaled, to fp16, with its columns in the order of the slabs.

    Every 64 columns of all the samples lie together.
    """
    block = tl.program_id(0)
    row, at = sampled_rows(block % SAMPLES, (n + SAMPLES - 1) // SAMPLES), block // SAMPLES * n * n
    scale = diagonal_scales(source + at, n, row)
    for k in range(0, padded, 4096):
        places = k + tl.arange(0, 4096)
        columns = slab_order(places)
        entries = tl.load(factor + at + row * n + columns, (columns < n) & (row < n), 0.0)
        piece = block // SAMPLES * (padded // 64) + places // 64
        tl.store(
            samples + (piece * SAMPLES + block % SAMPLES) * 64 + places % 64,
            (entries * scale).to(tl.float16),
            places < padded,
        )


@device_function
def loose_check(
    source: tl.tensor,
    factor: tl.tensor,
    samples: tl.tensor,
    slabs: tl.tensor,
    redo_list: tl.tensor,
    redo_count: tl.tensor,
    redo_marks: tl.tensor,
    n: tl.tensor,
    padded: tl.tensor,
    tolerance: tl.tensor,
    SAMPLES: tl.constexpr,
    DIAGONAL: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    """A block takes a row of tiles, the longest first, and estimates the residual's sum along each row.

    That must be at most `tolerance` times the matrix's norm, and the norm at least SPREAD times the diagonal entry.
    Sums are in the units of the last row once it is scaled, whose own sum is the lower bound on the norm.

    Left of the diagonal tile it reads the factor from the slabs, which hold the same values in half the bytes. They lie
    as in operands.cuh, where a diagonal tile takes the room of DIAGONAL entries.
    """
    tiles = (padded // 128).to(tl.int32)
    member, top = tl.program_id(0) // tiles, 128 * (tiles - 1 - tl.program_id(0) % tiles)
    matrix, lower, stride = source + member * n * n, factor + member * n * n, (n + SAMPLES - 1) // SAMPLES
    unit, sums = diagonal_scales(matrix, n, n - 1), tl.full([4096], 0, tl.float32)
    for start in range(0, n, 4096):
        along = start + tl.arange(0, 4096)
        sums += tl.abs(tl.load(matrix + (n - 1) * n + along, along < n, 0.0)) * unit * unit
    norm = tl.sum(sums)
    norm = tl.where(norm < float("inf"), norm, 0.0)
    places = tl.arange(0, 128)
    rows = top + slab_order(places)
    scales = diagonal_scales(matrix, n, rows)
    product, gram = tl.full([128, SAMPLES], 0, tl.float32), tl.full([128, 128], 0, tl.float32)
    above, depths = (top // 128).to(tl.int64), tl.arange(0, 64)[None, :]
    slabs += member * ((padded // 128 - 1) * (64 * padded + DIAGONAL)) + above * (64 * (top - 128) + DIAGONAL)
    samples += member * SAMPLES * padded
    # Offsets of 32 bits from these two corners leave the registers to the product.
    own_offsets = (
        (places // 8 * 128 + places % 8 * 8)[:, None] + depths // 16 * 2048 + depths // 8 % 2 * 64 + depths % 8
    )
    own_offsets = tl.max_contiguous(tl.multiple_of(own_offsets, [1, 8]), [1, 8])
    sample_offsets = tl.arange(0, SAMPLES)[:, None] * 64 + depths
    # The rows' squares come from a second product. Summed by hand, they would make Triton refill `own` too early.
    for k in range(0, top, 64):
        own = tl.load(slabs + 128 * k + own_offsets, eviction_policy="evict_first")
        product = tl.dot(own, tl.load(samples + SAMPLES * k + sample_offsets).T, product)
        gram = tl.dot(own, own.T, gram)
    squares = tl.sum(tl.where(places[:, None] == places[None, :], gram, 0.0), 1)
    for k in tl.range(top, top + 128, 64, num_stages=1):
        across = k + slab_order(depths)
        last = tl.load(lower + rows[:, None] * n + across, (rows < n)[:, None] & (across < n), 0.0) * scales[:, None]
        squares += tl.sum(last * last, 1)
        product = tl.dot(last.to(tl.float16), tl.load(samples + SAMPLES * k + sample_offsets).T, product)
    weights = unit / scales
    diagonal = tl.load(matrix + rows * (n + 1), rows < n, 0.0) * unit * unit
    total = tl.abs(squares * weights * weights - diagonal)
    pieces = column_quarters(product)
    for index in tl.static_range(len(pieces)):
        columns = sampled_rows(index * (SAMPLES // 4) + tl.arange(0, SAMPLES // 4), stride.to(tl.int32))
        far, near = tl.maximum(rows[:, None], columns[None, :]), tl.minimum(rows[:, None], columns[None, :])
        wanted = (far < n) & (far != near)
        entries = tl.load(matrix + far * n + near, wanted, 0.0) * unit * unit
        made = pieces[index] * weights[:, None] * (unit / diagonal_scales(matrix, n, columns))[None, :]
        total += tl.sum(tl.where(wanted, tl.abs(made - entries), 0.0), 1) * stride.to(tl.float32)
    suits = (total <= tolerance.to(tl.float32) * norm) & (SPREAD * diagonal <= norm)
    if tl.max(((rows < n) & ~suits).to(tl.int32)):  # noqa: SIM102 (Triton's `and` would not skip the exchange)
        if tl.atomic_xchg(redo_marks + member, 1) == 0:
            tl.store(redo_list + tl.atomic_add(redo_count, 1), member)


def serves_loose(problem: Problem, card: Card) -> bool:
    """Elsewhere `loose` is fast precision."""
    return problem.n >= LOOSE_FROM and problem.dtype == "float32" and has_wide_products(card)


def _loose_rates(dataflow: Dataflow) -> UpdateRates:
    return UpdateRates(wide_tiling(dataflow.card, 1).count, dataflow.card.multiprocessors, 0.8, 16, narrowest=8)


def _loose_update_launch(update: Update, card: Card, scratch: Address, target: Address, limits: LooseLimits) -> Launch:
    tiling = wide_tiling(card, 1)  # a stage is twice as deep, and as many bytes
    floats, length = matrix_types(update.aligned)
    types = (floats, "*fp16:16", "*fp8e4nv:16", "i64", length, "i64:128", "i64:128", length, "i64")
    constants = (("ROWS", tiling.rows), ("COLUMNS", tiling.columns), ("WEAK", limits.weak))
    kernel = TritonKernel(loose_update, types, constants, tiling.warps, tiling.stages, tiling.shared_bytes, 2)
    tiles = tiling.count(update.n - update.first, update.end - update.first)
    sizes = {name: getattr(update, name) for name in ("batch", "n", "padded", "first", "end")}
    blocks = min(update.batch * tiles, card.multiprocessors)
    return kernel.launch(blocks, scratch, source=INPUT, target=target, operands=update.operands, **sizes, tiles=tiles)


def _loose_check_launches(dataflow: Dataflow, samples: Address, limits: LooseLimits) -> list[Launch]:
    problem = dataflow.problem
    floats, length = matrix_types(problem.rows_aligned)
    given, sizes = (
        {"source": INPUT, "factor": OUTPUT, "samples": samples},
        {"n": problem.n, "padded": TILE * dataflow.tiles},
    )
    gather = TritonKernel(
        loose_gather, (floats, floats, "*fp16:16", length, "i64:128"), (("SAMPLES", _SAMPLES),), 8, 1, 16384
    )
    types = (floats, floats, "*fp16:16", "*fp16:16", "*i32", "*i32", "*i32", length, "i64:128", "fp64")
    constants = (("SAMPLES", _SAMPLES), ("DIAGONAL", 512 * DIAGONAL_SLOTS), ("SPREAD", limits.spread))
    check = TritonKernel(loose_check, types, constants, 8, 4, 225 << 10)
    slabs = Address(Buffer.WORKSPACE, dataflow.operands_at)
    redo = {
        "redo_list": Address(Buffer.WORKSPACE),
        "redo_count": Address(Buffer.CONTROL, _REDO_COUNT_AT),
        "redo_marks": Address(Buffer.CONTROL, _REDO_MARKS_AT),
    }
    return [
        gather.launch(problem.batch * _SAMPLES, **given, **sizes),
        check.launch(problem.batch * dataflow.tiles, **given, slabs=slabs, **redo, **sizes, tolerance=limits.tolerance),
    ]


def loose_plan(problem: Problem, card: Card, limits: LooseLimits | None = None, width: int | None = None) -> Plan:
    """Only tests give `limits` or a `width`: no small matrix meets the real limits."""
    limits = limits or LooseLimits(7 / 8 * 20 * problem.n * 2.0**-23, spread=min(96, round(0.62 * problem.n**0.5)))
    problem = replace(problem, precision="fast")
    chosen = default_dataflow(problem, card)
    dataflow = dataflow_for(problem, card, replace(chosen, band=min(chosen.band, 3)))
    widths = [width] * -(-problem.n // width) if width else fitted_widths(dataflow, 3072, _loose_rates)
    # The plane takes half the room that `panels_plan` leaves it. The updates, and then the samples, use the rest.
    plane_at, padded = dataflow.operands_at + dataflow.operand_bytes(fast=True), TILE * dataflow.tiles
    spare = Address(Buffer.WORKSPACE, plane_at + problem.batch * padded * padded)
    updated = replace(spare, offset=spare.offset + update_scratch_bytes(card))
    dataflow = replace(dataflow, updated=updated)
    plan = panels_plan("", dataflow, widths, lambda update: _loose_update_launch(update, card, spare, updated, limits))
    needed = updated.offset + 2 * problem.batch * padded * max(widths)
    *factoring, redo = plan.launches
    launches = (*factoring, *_loose_check_launches(dataflow, spare, limits), redo)
    return replace(
        plan, name="triton/panels/loose", launches=launches, workspace_bytes=max(plan.workspace_bytes, needed)
    )


# ======================================================================================================================
# fastchol.routes.shipped
#
# The route tables: those that come with the package, and one that goes before them.
# ======================================================================================================================

SHIPPED_TABLES: dict[str, str] = {
    "b200.json": r"""{
 "format_version": 1,
 "note": "B200 and B300. Not measured on those cards: it names only kernels whose source has also run on Hopper.",
 "rules": [
  {"architecture": "sm_100", "dtype": "float32", "n": [11776, null], "engine": "triton"},
  {"architecture": "sm_100", "dtype": "float32", "precision": "full", "n": [8192, null], "engine": "triton", "options": {"family": "panels", "width": 8192, "fitted": 1}},
  {"architecture": "sm_100", "dtype": "float32", "batch": [4, null], "n": [8192, null], "engine": "triton", "options": {"family": "panels", "width": 8192, "fitted": 1}},
  {"architecture": "sm_100", "dtype": "float32", "engine": "cuda"}
 ]
}
""",
    "h100.json": r"""{
 "format_version": 1,
 "note": "H100. The CUDA engine is the fastest at every size.",
 "rules": [
  {"architecture": "sm_90", "dtype": "float32", "engine": "cuda"}
 ]
}
""",
}
BUNDLED_TABLE: str | None = None


# ======================================================================================================================
# fastchol.dispatch
#
# From a problem and a card to a plan. It needs no GPU, compiles nothing and imports no compiler.
# ======================================================================================================================

LARGEST_N = 1 << 18
LARGEST_BATCH = (1 << 31) - 1

ENGINES: dict[str, Engine] = {
    "cuda": CudaEngine(),
    "triton": TritonEngine(),
    "mathdx": MathdxEngine(),
    "cute": CuteEngine(),
}

# Each operation's engines, in the order in which they are asked when no rule applies.
OPERATIONS: dict[str, Mapping[str, Engine]] = {FACTORIZATION: ENGINES, **OTHER_OPERATIONS}

_COMPILER_MODULES = {
    "cuda": (),
    "triton": ("triton",),
    "mathdx": ("nvmath", "numba_cuda"),
    "cute": ("cutlass",),
    TORCH: (),
}


class NoRouteError(RuntimeError):
    """No engine, or not the one that was forced, can solve the problem on this card."""


@dataclass(frozen=True)
class Routing:
    """The user's say in dispatch."""

    rules: tuple[Rule, ...] = ()  # tried before the shipped ones
    engine: str | None = None  # use no other, for the operations that it has

    def __post_init__(self) -> None:
        if self.engine is not None and self.engine not in ENGINES:
            raise ValueError(f"unknown engine {self.engine!r}: expected one of {', '.join(ENGINES)}")


@dataclass(frozen=True)
class Route:
    """What dispatch chose."""

    engine: str
    options: Options
    plan: Plan


def saved_table(architecture: str) -> Path | None:
    """Where `tune --save` keeps the rules for such a card. None if there is no cache folder."""
    folder = read_settings().cache_directory
    return folder and folder / "routes" / f"{architecture}.json"


@functools.cache
def _routing_from(table_path: Path | None, engine: str | None, saved: Path | None) -> Routing:
    rules = read_table(table_path) if table_path else ()
    for number, rule in enumerate(rules, 1):
        if OTHER_OPERATIONS and rule.operation not in OPERATIONS:  # the bundle cannot tell: it knows only one
            expected = f"one of {', '.join(OPERATIONS)}"
            raise TableError(f'{table_path}, rule {number}: operation must be {expected}, got "{rule.operation}"')
    if BUNDLED_TABLE is not None:
        rules += parse_table(BUNDLED_TABLE, "the bundled route table")
    with contextlib.suppress(OSError):  # a cache folder that cannot be searched holds no table
        for path in sorted(saved.parent.glob(saved.name)) if saved else ():
            # Environments share the folder, and not all of them may have the engine.
            rules += tuple(rule for rule in read_table(path) if is_installed(rule.engine))
    return Routing(rules, engine)


def current_routing() -> Routing:
    """The table named by `FASTCHOL_ROUTES` and the saved ones, which are read once, and `FASTCHOL_ENGINE`."""
    settings = read_settings()
    return _routing_from(settings.routes, settings.engine, saved_table("sm_*"))


@functools.cache
def shipped_rules() -> tuple[Rule, ...]:
    """The rules of every table that comes with the package."""
    return tuple(rule for name, text in SHIPPED_TABLES.items() for rule in parse_table(text, name))


def is_installed(engine: str) -> bool:
    """Whether the engine's optional packages can be found. None of them is imported."""
    return all(importlib.util.find_spec(module) is not None for module in _COMPILER_MODULES[engine])


def table_architecture(problem: Problem, card: Card) -> str:
    """Whose rules apply: the card's own, but the B200's for a portable problem on Hopper."""
    major, minor = (10, 0) if problem.portable and card.capability == (9, 0) else card.capability
    return f"sm_{major}{minor}"


def _engines_for(problem: Problem, routing: Routing) -> Mapping[str, Engine]:
    """The operation's engines, or only the forced one if it is among them."""
    engines = OPERATIONS[problem.operation]
    return {name: engine for name, engine in engines.items() if name == routing.engine} or engines


def _rules_for(problem: Problem, card: Card, routing: Routing) -> Iterator[Rule]:
    if problem.operation not in OPERATIONS:
        raise ValueError(f"unknown operation {problem.operation!r}: expected one of {', '.join(OPERATIONS)}")
    own = table_architecture(problem, card)

    def applies(rule: Rule, architecture: str) -> bool:
        facts = (architecture, problem.dtype, problem.precision, problem.batch, problem.n)
        return rule.operation == problem.operation and rule.covers(*facts)

    yield from (rule for rule in routing.rules if applies(rule, own))
    shipped = "sm_100" if card.is_like_b200 else own
    # A shipped rule only gains speed, so it must not make an optional package necessary.
    yield from (rule for rule in shipped_rules() if applies(rule, shipped) and is_installed(rule.engine))
    yield from map(Rule, OPERATIONS[problem.operation])


def _route_by(rule: Rule, problem: Problem, card: Card, routing: Routing) -> Route | None:
    """None if the rule's engine may not or cannot serve the problem."""
    engine = _engines_for(problem, routing).get(rule.engine)
    if engine is None or not (0 < problem.n <= LARGEST_N and 0 < problem.batch <= LARGEST_BATCH):
        return None
    if not (candidates := engine.candidates(problem, card)):
        return None
    if not rule.options:
        return Route(rule.engine, candidates[0], engine.plan(problem, card, candidates[0]))
    try:
        return Route(rule.engine, rule.options, engine.plan(problem, card, rule.options))
    except ValueError as error:
        if rule in routing.rules:
            warnings.warn(f"passing over the rule for {rule.engine} {dict(rule.options)}: {error}", stacklevel=3)
        return None


def find_route(problem: Problem, card: Card, routing: Routing | None = None) -> Route | None:
    """The first of the user's rules, the shipped rules and the defaults that its engine can serve, if there is one."""
    routing = routing or current_routing()
    if problem.precision == "loose":
        if "triton" in _engines_for(problem, routing) and serves_loose(problem, card) and problem.n <= LARGEST_N:
            return Route("triton", {}, loose_plan(problem, card))
        problem = replace(problem, precision="fast")
    for rule in _rules_for(problem, card, routing):
        if route := _route_by(rule, problem, card, routing):
            return route
    return None


def is_left_to_torch(problem: Problem, card: Card, routing: Routing | None = None) -> bool:
    """Whether a rule that names torch comes before the route. Only the API asks, and a forced engine overrules it."""
    routing = routing or current_routing()
    rules = list(_rules_for(problem, card, routing))
    first = next((place for place, rule in enumerate(rules) if rule.engine == TORCH), None)
    if first is None or routing.engine in OPERATIONS[problem.operation]:
        return False
    return not any(_route_by(rule, problem, card, routing) for rule in rules[:first])


def can_serve(problem: Problem, card: Card, routing: Routing | None = None) -> bool:
    """Whether `choose_plan` has an answer. Building it may still need an extra: see `is_installed`."""
    return find_route(problem, card, routing) is not None


def choose_plan(problem: Problem, card: Card, routing: Routing | None = None) -> Plan:
    """The plan for a problem with at least one entry."""
    if problem.n > LARGEST_N or problem.batch > LARGEST_BATCH:
        raise ValueError(
            f"expected n <= {LARGEST_N} and batch <= {LARGEST_BATCH}, got n = {problem.n} and batch = {problem.batch}"
        )
    routing = routing or current_routing()
    if route := find_route(problem, card, routing):
        return route.plan
    verb = "factor" if problem.operation == FACTORIZATION else f"serve {problem.operation} for"
    forced = routing.engine in OPERATIONS[problem.operation]
    subject = f"the {routing.engine} engine does not {verb}" if forced else f"no engine can {verb}"
    raise NoRouteError(f"{subject} {problem.batch} {problem.dtype} matrices of n = {problem.n} on {card.architecture}")


# ======================================================================================================================
# fastchol.runtime.internals
#
# Every private name of torch that the runtime uses. Both skip Python code that would cost a small call dearly.
# ======================================================================================================================

# What torch.compile's own code allocates with: the caching allocator of the current GPU, without torch's dispatcher.
allocate_strided: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

# `torch.cuda.current_device`, without its check that CUDA has started. A CPU build of torch has only the public name.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


# ======================================================================================================================
# fastchol.runtime.launch
#
# A launch, made ready for the driver.
# ======================================================================================================================

Buffers = tuple[int, ...]  # device addresses, in the order of `Plan.slot`


def driver_result(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned after its status, if any. Raises on a bad status."""
    if result[0]:
        raise RuntimeError(f"CUDA driver error: {result[0].name}")
    return result[1] if len(result) > 1 else None


def pointer_argument(address: int) -> Any:
    """An address in the form that ctypes passes on without converting it."""
    return ctypes.c_void_p.from_param(address)


def argument_word(argument: Argument) -> int:
    """A number's 64 bits. An address is 0 until the call."""
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<d", argument), "little")
    return 0 if isinstance(argument, Address) else argument


class LaunchConfiguration(ctypes.Structure):
    """The driver's `CUlaunchConfig`, with no attributes."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("queue", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class BoundStep:
    """A launch with its argument words laid out. `function` is its loaded kernel, and `handle` its queue."""

    def __init__(self, plan: Plan, step: Launch, function: int, handle: int = 0) -> None:
        arguments, count = step.arguments.values(), len(step.arguments)
        self.step, self.function = step, function
        words = (ctypes.c_uint64 * count)(*map(argument_word, arguments))
        self.words = memoryview(words).cast("B").cast("Q")  # quicker to write than ctypes
        self._places = [(i, plan.slot(a), a.offset) for i, a in enumerate(arguments) if isinstance(a, Address)]
        # A kernel that takes the words as one struct reads only the first of these pointers.
        self._pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(words) + 8 * i for i in range(count)))
        self.parameters = ctypes.addressof(self._pointers)
        self._configuration = LaunchConfiguration((step.blocks, 1, 1), (step.threads, 1, 1), step.shared_bytes, handle)
        self._call = (*map(pointer_argument, (ctypes.addressof(self._configuration), function, self.parameters)), None)

    def point_at(self, buffers: Buffers) -> tuple[Any, ...]:
        """Fills in the addresses. Returns the arguments of `cuLaunchKernelEx`."""
        words = self.words
        for index, buffer, offset in self._places:
            words[index] = buffers[buffer] + offset
        return self._call


# ======================================================================================================================
# fastchol.runtime.graphs
#
# CUDA graphs for plans of several launches, cached by the addresses that they hold.
# ======================================================================================================================

GRAPH_LIMIT = 256


class GraphCache:
    """The newest graphs of one queue. It holds addresses, never tensors."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._graphs: dict[tuple[BoundStep, Buffers], tuple[Any, Any] | None] = {}  # each as ctypes takes it, too

    def __len__(self) -> int:
        return sum(graph is not None for graph in self._graphs.values())

    def find(self, steps: tuple[BoundStep, ...], buffers: Buffers) -> Any:
        """The graph of `steps` on `buffers`, or None."""
        held = self._graphs.get((steps[0], buffers))  # a bound step belongs to one plan
        return held and held[1]

    def note(self, steps: tuple[BoundStep, ...], buffers: Buffers) -> None:
        """Follows a launch without a graph, so that the GPU has work while this builds one.

        It does so the second time: addresses that never return cost no graph.
        """
        key = (steps[0], buffers)
        if key in self._graphs:
            graph = self._build(steps, buffers)
            self._graphs[key] = (graph, pointer_argument(int(graph)))
        else:
            self._graphs[key] = None
            self._trim(GRAPH_LIMIT)

    def clear(self) -> None:
        """Destroys every graph. The driver lets one that is running finish."""
        self._trim(0)

    def _trim(self, limit: int) -> None:
        while len(self._graphs) > limit:
            if held := self._graphs.pop(next(iter(self._graphs))):
                driver_result(self._driver.cuGraphExecDestroy(held[0]))

    def _build(self, steps: Sequence[BoundStep], buffers: Buffers) -> Any:
        """A linear chain, built node by node, since work on CUDA's default queue cannot be captured."""
        driver = self._driver
        graph = driver_result(driver.cuGraphCreate(0))
        try:
            previous: list[Any] = []
            for bound in steps:
                bound.point_at(buffers)
                node = driver.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.sharedMemBytes = bound.function, bound.step.shared_bytes
                node.gridDimX, node.gridDimY, node.gridDimZ = bound.step.blocks, 1, 1
                node.blockDimX, node.blockDimY, node.blockDimZ = bound.step.threads, 1, 1
                node.kernelParams = bound.parameters
                previous = [driver_result(driver.cuGraphAddKernelNode(graph, previous, len(previous), node))]
            return driver_result(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver_result(driver.cuGraphDestroy(graph))


# ======================================================================================================================
# fastchol.runtime.queues
#
# What calls share when they run in order on the GPU. Calls on different queues share nothing, so none waits.
# ======================================================================================================================

_LEAST_CONTROL_WORDS = 1 << 14


class Queue:
    """One of the driver's queues, in one context. `handle` is the driver's name for it, 0 for the context's default.

    `lock` guards all the rest. It is held from filling in a plan's arguments to its last launch, since every driver
    call releases the interpreter's lock, and two plans that took turns would mix up their control words.
    """

    def __init__(self, driver: Any, handle: int, reserve: Callable[[int], int], keeps_graphs: bool) -> None:
        self.handle, self.lock, self.graphs = handle, threading.RLock(), GraphCache(driver)
        self.argument = pointer_argument(handle) if handle else None  # the handle, as ctypes takes it
        self.keeps_graphs = keeps_graphs
        self._driver, self._reserve = driver, reserve
        self.control_words = 0
        self._reserved: list[int] = []  # the last is in use; work in flight may still need the others

    def control(self, words: int) -> int:
        """The address of at least so many words, which are zero when the next launch starts."""
        if words > self.control_words:
            words = max(words, 2 * self.control_words, _LEAST_CONTROL_WORDS)
            self._reserved.append(self._reserve(4 * words))
            self.control_words = words
            driver_result(self.zero_control())
        return self._reserved[-1]

    def zero_control(self) -> tuple[Any, ...]:
        """After the launches so far. Returns the driver's answer."""
        return tuple(self._driver.cuMemsetD32Async(self._reserved[-1], 0, self.control_words, self.handle))

    def release(self) -> None:
        """Drops the graphs and the control words. If there are any words, it first waits for the current context."""
        with self.lock:
            self.graphs.clear()
            if self._reserved:
                driver_result(self._driver.cuCtxSynchronize())
            self.control_words = 0
            while self._reserved:
                driver_result(self._driver.cuMemFree(self._reserved.pop()))


# ======================================================================================================================
# fastchol.runtime.device
#
# One GPU, as the CUDA driver sees it: its limits, its contexts, their queues and the kernels loaded into it.
# ======================================================================================================================

_PRIMARY = -1  # in place of the id of the primary context, which is not worth a driver call
_EMPTY_KERNEL = CudaKernel("nothing", "nothing", (), {"nothing": 'extern "C" __global__ void nothing() {}\n'})


class _ThreadWord(threading.local):
    """Room for an answer of the driver. Each thread has its own, so asking needs no lock."""

    def __init__(self) -> None:
        word = (ctypes.c_uint64 * 1)()
        self.word_and_address = word, pointer_argument(ctypes.addressof(word))


class Device:
    """Use `open_device`, which keeps one of these for each GPU."""

    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise BuildError(f"the CUDA engine needs the cuda-bindings package: {error}") from error
        self.driver: Any = driver
        self.index, self.place = index, torch.device("cuda", index)
        driver_result(driver.cuInit(0))
        handle = driver_result(driver.cuDeviceGet(index))
        self.context = driver_result(driver.cuDevicePrimaryCtxRetain(handle))
        # The driver calls that every factorization makes go through ctypes, which has less to do than cuda-bindings.
        library = ctypes.CDLL("libcuda.so.1")
        self.launch_kernel, self.launch_graph = library.cuLaunchKernelEx, library.cuGraphLaunch
        self._get_context, self._primary, self._answer = library.cuCtxGetCurrent, int(self.context), _ThreadWord()

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(driver_result(driver.cuDeviceGetAttribute(which, handle)))

        self.card = Card(
            (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._building: dict[Kernel, threading.Lock] = {}
        self._functions: dict[Kernel, tuple[int, int]] = {}  # the address, and the shared memory that it may have
        self._is_green: dict[int, bool] = {}  # by the id of a context, which unlike its address is never reused
        self.queues: dict[tuple[int, int], Queue] = {}  # by the context's id and the queue's handle

    def queue(self, handle: int) -> Queue | None:
        """That queue of the thread's context, or None if the thread must first make this GPU `current`.

        Torch's work goes to whichever context is the thread's. A green context is a share of the primary one's
        multiprocessors, with its kernels and memory but a default queue of its own, so our work must stay in it too.
        """
        word, address = self._answer.word_and_address
        self._get_context(address)
        if current_gpu() != self.index:
            return None
        if word[0] == self._primary:
            return self.queues.get((_PRIMARY, handle)) or self._new_queue(_PRIMARY, handle)
        if (context := self._green_context_id(word[0])) is None:
            return None
        return self.queues.get((context, handle)) or self._new_queue(context, handle)

    def _green_context_id(self, address: int) -> int | None:
        """None for any other kind of context. The driver tells them apart: it refuses our kernels in all others."""
        if not address:
            return None
        context = int(driver_result(self.driver.cuCtxGetId(address)))
        if context not in self._is_green:
            (refused,) = self.driver.cuLaunchKernel(self.function(_EMPTY_KERNEL, 0), 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
            self._is_green[context] = not refused
        return context if self._is_green[context] else None

    def _new_queue(self, context: int, handle: int) -> Queue:
        # A graph belongs to its context, and the owner of a green one may destroy it at any time.
        made = Queue(self.driver, handle, self._reserve, keeps_graphs=context == _PRIMARY)
        return self.queues.setdefault((context, handle), made)

    def _reserve(self, size: int) -> int:
        """Memory that outlives a call. Torch's allocator may be serving a graph's private pool, which forbids that."""
        with self.current():
            answer = self.driver.cuMemAlloc(size)
            if answer[0] == self.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                torch.cuda.empty_cache()
                answer = self.driver.cuMemAlloc(size)
            if answer[0] == self.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes of control words.")
            return int(driver_result(answer))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """For a while, makes this torch's GPU, and its primary context the thread's: the two can differ."""
        with torch.cuda.device(self.index):
            driver_result(self.driver.cuCtxPushCurrent(self.context))
            try:
                yield
            finally:
                driver_result(self.driver.cuCtxPopCurrent())

    def fail(self, status: int) -> None:
        """Raises the error that a launch returned."""
        driver_result((self.driver.CUresult(status),))

    def function(self, kernel: Kernel, shared_bytes: int) -> int:
        """The address of the loaded kernel, compiled on first use. Only threads that need the same kernel wait."""
        driver = self.driver
        with self._building.setdefault(kernel, threading.Lock()):
            if kernel not in self._functions:
                cubin = kernel.build(self.card.architecture)
                with self.current():
                    module = driver_result(driver.cuModuleLoadData(cubin))
                    loaded = driver_result(driver.cuModuleGetFunction(module, kernel.entry.encode()))
                self._functions[kernel] = int(loaded), 0
            function, allowed = self._functions[kernel]
            if shared_bytes > allowed:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                with self.current():
                    driver_result(driver.cuFuncSetAttribute(function, limit, shared_bytes))
                self._functions[kernel] = function, shared_bytes
            return function

    def release(self) -> None:
        """Drops the graphs and the device memory kept between calls."""
        with self.current():  # waiting for the primary context covers its green ones
            for queue in list(self.queues.values()):
                queue.release()


_DEVICES: dict[int, Device] = {}


def open_device(index: int) -> Device:
    """The GPU that torch calls `cuda:index`."""
    return _DEVICES.get(index) or _DEVICES.setdefault(index, Device(index))


def opened_devices() -> list[Device]:
    """Those that have been used. Opening any other would create a context on it."""
    return list(_DEVICES.values())


# ======================================================================================================================
# fastchol.runtime.executor
#
# Runs a plan. All that can be prepared is, so that a call is an allocation or two and one driver call.
#
# The host sets the pace of the smallest shapes, and a first call finds the CPU's caches cold: there, every call into
# torch or the driver costs microseconds.
# ======================================================================================================================

Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # sizes and strides, as plain tuples


class Executor:
    """A plan bound to one GPU. Inputs must have the plan's layouts.

    `handle` names the queue where the work goes, 0 being CUDA's default. `captured` says that the caller is recording
    it into a graph of their own, which may then run at any time.
    """

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device = device
        self.plan = plan
        self._functions = [device.function(step.kernel, step.shared_bytes) for step in plan.launches]
        self._steps: dict[Queue, tuple[BoundStep, ...]] = {}  # a queue's lock guards its own argument words
        self._graphed = len(plan.launches) > 1
        self._workspace = ((plan.workspace_bytes,), (1,), torch.uint8) if plan.workspace_bytes else None
        self._allocations: dict[tuple[int, ...] | None, list[Allocation]] = {}

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        """The plan's first output, in a new tensor."""
        return self.produce([tensor.data_ptr() for tensor in inputs])[0]

    def _outputs(self, batch_shape: tuple[int, ...] | None) -> list[Allocation]:
        made = [(*each.sizes_and_strides(batch_shape), getattr(torch, each.dtype)) for each in self.plan.outputs]
        return self._allocations.setdefault(batch_shape, made)

    def _bind(self, handle: int) -> tuple[BoundStep, ...]:
        pairs = zip(self.plan.launches, self._functions, strict=True)
        return tuple(BoundStep(self.plan, step, function, handle) for step, function in pairs)

    def produce(
        self,
        sources: Sequence[int],
        batch_shape: tuple[int, ...] | None = None,
        handle: int = 0,
        captured: bool = False,
    ) -> list[torch.Tensor]:
        """Every output, for the inputs at the addresses `sources`, which the caller keeps alive."""
        if (queue := self.device.queue(handle)) is None:
            with self.device.current():
                return self.produce(sources, batch_shape, handle, captured)
        outputs, addresses = [], [*sources]
        for allocation in self._allocations.get(batch_shape) or self._outputs(batch_shape):
            outputs.append(output := allocate_strided(*allocation))
            addresses.append(output.data_ptr())
        if self._workspace is None:
            self._launch((*addresses, 0), queue, captured)
        else:
            workspace = allocate_strided(*self._workspace)
            self._launch((*addresses, workspace.data_ptr()), queue, captured)
        return outputs

    def producer(self) -> Callable[[int], torch.Tensor]:
        """`produce` for one input and one output on CUDA's default queue, with a shorter path for a lone launch."""
        first, *others = self.plan.launches
        places = {i: word for i, word in enumerate(first.arguments.values()) if isinstance(word, Address)}
        if others or places.pop(0, None) != INPUT or set(places.values()) != {OUTPUT}:
            return lambda source: self.produce((source,))[0]
        (bound,), (allocation,) = self._bind(0), self._outputs(None)
        arguments, targets = bound.point_at((0, 0, 0, 0)), tuple(places)
        index, launch = self.device.index, self.device.launch_kernel
        # A thread takes this out while it uses the words. From cold caches a lock would cost several microseconds.
        spare = [bound]

        def produce(source: int) -> torch.Tensor:
            try:
                words = spare.pop().words
            except IndexError:
                return self.produce((source,))[0]
            try:
                if current_gpu() == index:
                    output = allocate_strided(*allocation)
                    words[0], target = source, output.data_ptr()
                    for place in targets:
                        words[place] = target
                    if not launch(*arguments):
                        return output
                    del output
            finally:
                spare.append(bound)
            # The driver refuses a kernel in a context that lacks it. This sets the context, or raises any other error.
            return self.produce((source,))[0]

        return produce

    def run(self, *tensors: torch.Tensor | None, handle: int = 0, captured: bool = False) -> None:
        """Launches the plan on memory that the caller provides: its inputs, its outputs, then its workspace or None."""
        if (queue := self.device.queue(handle)) is None:
            with self.device.current():
                return self.run(*tensors, handle=handle, captured=captured)
        return self._launch(tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors), queue, captured)

    def _launch(self, addresses: Buffers, queue: Queue, captured: bool) -> None:
        device, words, control_at = self.device, self.plan.control_words, 0
        steps = self._steps.get(queue) or self._steps.setdefault(queue, self._bind(queue.handle))
        with queue.lock:
            if words and captured:
                control = torch.zeros(words, dtype=torch.int32, device=device.place)
                control_at = control.data_ptr()
            elif words:
                control_at = queue.control(words)
            buffers = (*addresses, control_at)
            graphed = self._graphed and queue.keeps_graphs and not captured
            if graphed and (graph := queue.graphs.find(steps, buffers)) is not None:
                if status := device.launch_graph(graph, queue.argument):
                    device.fail(status)
                return
            try:
                for bound in steps:
                    if status := device.launch_kernel(*bound.point_at(buffers)):
                        device.fail(status)
            except BaseException:
                if words and not captured:
                    queue.zero_control()  # a plan cut short leaves them dirty
                raise
            if graphed:
                queue.graphs.note(steps, buffers)


# ======================================================================================================================
# fastchol.core
#
# From a kind of input to its executor: what the leaderboard entry and the public API share.
# ======================================================================================================================

PRECISIONS = ("fast", "full")

# Every executor that a cache still holds, here or in the leaderboard's entry.
_LIVE_EXECUTORS: weakref.WeakValueDictionary[tuple[Any, ...], Executor] = weakref.WeakValueDictionary()


def check_precision(precision: str) -> None:
    """Raises `ValueError` for any other."""
    if precision not in PRECISIONS:
        raise ValueError(f"expected precision 'fast' or 'full', got {precision!r}")


def describe_problem(
    batch: int,
    n: int,
    dtype: torch.dtype,
    precision: str,
    aligned: bool,
    operation: str = FACTORIZATION,
    right_hand_sides: int = 0,
    flags: tuple[Any, ...] = (),
) -> Problem:
    """The problem that dispatch is asked about."""
    if precision != "loose":  # only the leaderboard's entry can ask for that: the API has checked its own argument
        check_precision(precision)
    name, portable = str(dtype).removeprefix("torch."), read_settings().portable
    return Problem(batch, n, name, precision, aligned, portable, operation, right_hand_sides, flags)


def plan_for(index: int, *facts: Any) -> Plan:
    """What a call runs on `cuda:index`, for the problem that `describe_problem` makes of `facts`. Compiles nothing.

    An input that has been seen keeps its plan, even if the settings have changed since.
    """
    if executor := _LIVE_EXECUTORS.get((index, *facts)):
        return executor.plan
    return choose_plan(describe_problem(*facts), open_device(index).card)


@functools.lru_cache(maxsize=512)
def executor_for(index: int, *facts: Any) -> Executor:
    """That plan, compiled and loaded."""
    executor = _LIVE_EXECUTORS.get((index, *facts)) or Executor(open_device(index), plan_for(index, *facts))
    return _LIVE_EXECUTORS.setdefault((index, *facts), executor)


# ======================================================================================================================
# fastchol.leaderboard
#
# The entry for GPU MODE's `cholesky` leaderboard.
# ======================================================================================================================

DEFAULT_PRECISION = "fast"  # `tools/bundle.py --precision` sets this
ENTRY_PRECISION = read_settings().precision or DEFAULT_PRECISION


@functools.lru_cache(maxsize=512)
def entry_route(shape: torch.Size, dtype: torch.dtype, index: int, offset: int) -> Callable[[int], torch.Tensor] | None:
    """Checks a kind of input once. The result factors contiguous ones on a GPU that start `offset` past 16 bytes."""
    if dtype != torch.float32:
        raise TypeError(f"expected a float32 tensor, got {dtype}")
    if len(shape) != 3 or shape[1] != shape[2]:
        raise ValueError(f"expected square matrices of shape (batch, n, n), got {tuple(shape)}")
    batch, n, _ = shape
    if index < 0 or batch == 0 or n == 0:
        return None
    return executor_for(index, batch, n, dtype, ENTRY_PRECISION, offset == 0).producer()


def custom_kernel(data: torch.Tensor) -> torch.Tensor:
    """The lower Cholesky factors of float32 matrices `(batch, n, n)`, in a new tensor.

    Only the lower triangles are read. A matrix that is not positive definite gets a factor that is not finite. The work
    is queued on CUDA's default queue; a CPU tensor goes to torch.
    """
    if not isinstance(data, torch.Tensor):
        raise TypeError(f"expected a float32 tensor, got {type(data).__name__}")
    contiguous = data.is_contiguous()
    source = data.data_ptr() if contiguous else 0
    produce = entry_route(data.shape, data.dtype, data.get_device(), source % 16)
    if produce is None:
        if not data.numel():
            return data.new_empty(data.shape)
        factor, failed = torch.linalg.cholesky_ex(data)
        return torch.where(failed[:, None, None] != 0, torch.nan, factor)
    if contiguous:
        return produce(source)
    packed = data.contiguous()
    return produce(packed.data_ptr())


def route_name(batch: int, n: int) -> str:
    """What `custom_kernel` runs for such a batch on the current GPU."""
    if not torch.cuda.is_available():
        return "torch (CPU)"
    return plan_for(torch.cuda.current_device(), batch, n, torch.float32, ENTRY_PRECISION, True).name
