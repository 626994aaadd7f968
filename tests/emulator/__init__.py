"""Runs a plan's real CUDA source on the CPU: g++ compiles it against an emulation of ptx/ (see machine.h)."""

import ctypes
import functools
import math
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from fastchol.runtime.compiler import cached_build
from fastchol.runtime.launch import argument_word
from fastchol.runtime.plan import Address

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-O2", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fno-gnu-unique"]
FLAGS += ["-I."]
FLAGS += ["-mf16c", "-mfma", "-fcf-protection=none"] if platform.machine() == "x86_64" else []
GUARD = 4096


class HostCall(NamedTuple):
    """Stands in a plan for a launch that a test writes in Python: `run` gets the values of `arguments`, in order."""

    run: object
    arguments: dict


def argument_checks(arguments):
    """C++ that compiles only if the kernel's `Arguments` has exactly these names, in this order, of these kinds."""
    lines = [f'static_assert(sizeof(Arguments) == {8 * len(arguments)}, "the launch has another number of arguments");']
    for place, (name, value) in enumerate(arguments.items()):
        kind = "pointer" if isinstance(value, Address) else "floating_point" if isinstance(value, float) else "integral"
        right = f"offsetof(Arguments, {name}) == {8 * place} && sizeof(Arguments::{name}) == 8"
        right += f" && std::is_{kind}_v<decltype(Arguments::{name})>"
        lines.append(f'static_assert({right}, "the launch has {name} as argument {place}, a 64-bit {kind}");')
    return "\n".join(["#include <cstddef>", "#include <type_traits>", *lines, ""])


@functools.cache
def build(kernel, checks):
    own = (path for path in sorted(HERE.rglob("*")) if path.suffix in (".h", ".cuh", ".cpp"))
    files = {**kernel.sources, **{path.relative_to(HERE).as_posix(): path.read_text() for path in own}}
    files["launch.cpp"] += checks
    flags = [*FLAGS, f'-DKERNEL_FILE="{kernel.file}"', f"-DKERNEL_ENTRY={kernel.entry}"]
    flags += [f"-D{name}={value}" for name, value in kernel.defines]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"

        def compile_library():
            for name, text in files.items():
                (Path(folder) / name).parent.mkdir(parents=True, exist_ok=True)
                (Path(folder) / name).write_text(text)
            subprocess.run(["g++", *flags, "launch.cpp", "-o", library], cwd=folder, check=True)
            return library.read_bytes()

        library.write_bytes(cached_build((flags, files), compile_library))
        launch = ctypes.CDLL(str(library)).launch
    launch.restype = ctypes.c_char_p
    return launch


def tensor_in(memory, layout):
    return memory.view(getattr(torch, layout.dtype)).as_strided(*layout.sizes_and_strides())


def emulate(plan, *inputs, resident=3, seed=0, blank=255, workspace=None, initial=()):
    """The plan's output, or a tuple of several. Stray writes, changed inputs and dirty control words are errors.

    Inputs are brought into the plan's layouts. Outputs and workspace start with every byte `blank`, which is NaN by
    default, unless `initial` has the outputs' contents. At most `resident` blocks run at once. `workspace` receives a
    copy of the final workspace.
    """
    given = []
    for tensor, layout in zip(inputs, plan.inputs, strict=True):
        assert tensor.dtype == getattr(torch, layout.dtype) and tensor.numel() == layout.batch * math.prod(layout.shape)
        given.append((tensor.mT if layout.column_major else tensor).contiguous().view(-1).view(torch.uint8))
    before = [each.clone() for each in given]
    sizes = [each.batch * math.prod(each.shape) * getattr(torch, each.dtype).itemsize for each in plan.outputs]
    sizes += [plan.workspace_bytes, 4 * plan.control_words]
    fenced = [torch.full((size + 2 * GUARD,), 255, dtype=torch.uint8) for size in sizes]
    *written, scratch, control = (whole[GUARD:-GUARD].fill_(blank) for whole in fenced)
    outputs = tuple(map(tensor_in, written, plan.outputs))
    for output, contents in zip(outputs, initial, strict=False):
        output.copy_(contents)
    memory = (*given, *written, scratch, control.zero_())
    for launch in plan.launches:
        words = [
            memory[plan.slot(a)].data_ptr() + a.offset if isinstance(a, Address) else argument_word(a)
            for a in launch.arguments.values()
        ]
        if isinstance(launch, HostCall):
            launch.run(*words)
            continue
        packed = (ctypes.c_uint64 * len(words))(*words)
        run = build(launch.kernel, argument_checks(launch.arguments))
        fault = run(packed, launch.blocks, launch.threads, launch.shared_bytes, resident, seed)
        assert fault is None, fault
    for name, whole in zip([*["an output"] * len(outputs), "the workspace", "the control words"], fenced, strict=True):
        assert (whole[:GUARD] == 255).all() and (whole[-GUARD:] == 255).all(), f"wrote outside {name}"
    assert not control.any(), "control words were left dirty"
    assert all(map(torch.equal, given, before)), "an input was changed"
    if workspace is not None:
        workspace.copy_(scratch)
    return outputs[0] if len(outputs) == 1 else outputs
