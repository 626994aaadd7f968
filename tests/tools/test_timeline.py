import torch

import timeline
from emulator import emulate
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import STAMP_WORDS, Dataflow
from matrices import H100, dense


def test_the_debug_build_stamps_each_tile_in_order_and_can_be_drawn(tmp_path):
    dataflow = Dataflow(Problem(1, 256), H100, fast=True, stamps=True)
    plan = dataflow.plan()
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8)
    emulate(plan, dense(1, 256), blank=0, workspace=workspace)
    stamps = workspace[dataflow.workspace_bytes :].view(torch.int64).view(-1, STAMP_WORDS)
    assert (stamps[:, timeline.WHERE] & 0xFFFFFFFF).tolist() == [0, 1 << 16, 1 << 16 | 1]
    phases = stamps[:, [timeline.STARTED, timeline.LOADED, timeline.ACCUMULATED, timeline.LAST_STEP]]
    assert (phases.diff() > 0).all()
    timeline.draw(stamps, "title", tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
