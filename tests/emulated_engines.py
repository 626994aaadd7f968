"""Sends the API's CPU tensors through dispatch and our kernels, on the emulator, as it does with CUDA tensors."""

import ctypes
import functools
import math
from dataclasses import replace
from types import SimpleNamespace

import torch

from emulator import emulate, tensor_in
from fastchol.api import engines
from fastchol.core import describe_problem
from fastchol.dispatch import choose_plan
from fastchol.runtime.plan import Buffer
from matrices import H100


def tensor_at(address, layout):
    """What a kernel would find there."""
    size = layout.batch * math.prod(layout.shape) * getattr(torch, layout.dtype).itemsize
    return tensor_in(torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8), layout)


def in_place(plan):
    def moved(word):
        return (
            replace(word, buffer=Buffer.OUTPUT)
            if getattr(word, "buffer", None) is Buffer.INPUT and not word.index
            else word
        )

    arguments = ({name: moved(word) for name, word in launch.arguments.items()} for launch in plan.launches)
    return replace(plan, launches=[replace(launch, arguments=next(arguments)) for launch in plan.launches])


def forget_decisions():
    """They hold executors, which may be another test's stand-ins."""
    for decisions in engines._DECISIONS:
        decisions.cache_clear()


def use_emulator(monkeypatch):
    """From here on float32 runs on the CUDA engine. Returns a list that receives the name of each plan that runs."""
    ran = []
    forget_decisions()

    def plan_for(index, *facts):
        return choose_plan(describe_problem(*facts), H100)

    @functools.cache
    def executor_for(*facts):
        plan = plan_for(*facts)

        def produce(sources, batch_shape, *_):
            ran.append(plan.name)
            results = emulate(plan, *map(tensor_at, sources, plan.inputs))
            return [
                result.as_strided(*layout.sizes_and_strides(batch_shape)).clone()
                for result, layout in zip(results if len(plan.outputs) > 1 else [results], plan.outputs, strict=True)
            ]

        def run(*tensors, **_):
            """Where the first output overwrites the first input, the launches read the output's memory instead."""
            ran.append(plan.name)
            addresses = [each.data_ptr() for each in tensors]
            given = [*map(tensor_at, addresses, plan.inputs)]
            outputs = [*map(tensor_at, addresses[len(given) :], plan.outputs)]
            overwrites = addresses[0] == addresses[len(given)]
            results = emulate(in_place(plan) if overwrites else plan, *given, initial=outputs[:overwrites])
            for output, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
                output.copy_(result)

        return SimpleNamespace(plan=plan, produce=produce, run=run)

    monkeypatch.setattr(engines, "reason_against", lambda A: None if A.dtype == torch.float32 else "not emulated")
    monkeypatch.setattr(engines, "open_device", lambda index: SimpleNamespace(card=H100))
    monkeypatch.setattr(engines, "plan_for", plan_for)
    monkeypatch.setattr(engines, "executor_for", executor_for)
    monkeypatch.setattr(engines, "current_stream_handle", lambda index: 0)
    return ran
