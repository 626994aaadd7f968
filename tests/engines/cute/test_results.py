"""The CuTe engine on a card. Its kernels come from the DSL or from a cache that was filled elsewhere."""

import pytest
import torch

from fastchol.engines.base import Problem
from fastchol.engines.cute.engine import CuteEngine, CuteKernel, cute_launch
from fastchol.engines.panels import Update
from fastchol.runtime.compiler import BuildError
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from fastchol.runtime.plan import Address, Buffer, Plan
from matrices import CONDS, dense, rbf, residual
from reference import check_implementation, generate_input

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    device = open_device(0)
    if not CuteEngine().candidates(Problem(1, 256), device.card):
        pytest.skip("the CuTe engine needs Hopper or Blackwell")
    try:
        CuteKernel(1, True).build(device.card.architecture)
    except BuildError as error:
        if not isinstance(error.__cause__, ImportError):
            raise
        pytest.skip("needs nvidia-cutlass-dsl")
    return device


def executor_for(device, data, precision, **changes):
    problem = Problem(*data.shape[:2], precision=precision, aligned=data.data_ptr() % 16 == 0)
    options = {**CuteEngine().candidates(problem, device.card)[0], **changes}
    plan = CuteEngine().plan(problem, device.card, options)
    assert any(isinstance(launch.kernel, CuteKernel) for launch in plan.launches)
    return Executor(device, plan)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(
    ("batch", "n", "first", "end"),
    [(1, 129, 128, 129), (3, 1001, 384, 768), (2, 1412, 128, 1412), (70, 640, 256, 512), (1, 7168, 2048, 4096)],
)
def test_an_update_keeps_its_contract(device, parts, batch, n, first, end):
    torch.manual_seed(n)
    padded = -(-n // 128) * 128
    data = torch.randn(batch, n, n, device="cuda")
    data.diagonal(dim1=1, dim2=2).copy_(4 ** torch.randn(batch, n, device="cuda"))
    workspace = torch.full((2 * batch * parts * padded * padded + (1 << 16),), 255, dtype=torch.uint8, device="cuda")
    planes = workspace[: -(1 << 16)].view(torch.float16).view(batch, parts, padded, padded)
    for part in range(parts):
        planes[:, part, first:n, :first] = torch.randn(batch, n - first, first, device="cuda") * 1024 / 4096**part
    update = Update(batch, n, first, end, padded, parts, Address(Buffer.WORKSPACE), n % 4 == 0)
    output = torch.full_like(data, torch.nan)
    matrices = (Problem(batch, n).matrices,)
    Executor(device, Plan("update", (cute_launch(update, device.card),), matrices, matrices)).run(
        data, output, workspace
    )

    p = planes[:, :, first:n, :first].double().sum(1)
    s = 2.0 ** (78 - ((data.diagonal(dim1=1, dim2=2).view(torch.int32) >> 23) + 1) // 2).double()
    expected = (
        data[:, first:, first:end] * s[:, first:, None] * s[:, None, first:end] - p @ p[:, : end - first].mT
    ).tril()
    error = (output[:, first:, first:end].tril() - expected).norm() / expected.norm()
    assert error < (1e-5 if parts == 1 else 3e-7)
    output[:, first:, first:end] = torch.nan
    assert output.isnan().all(), "wrote outside its panel"


@pytest.mark.parametrize("precision", ["fast", "full"])
@pytest.mark.parametrize(("batch", "n"), [(5, 132), (3, 777), (2, 2304)])
def test_passes_the_checker_on_every_family(device, precision, batch, n):
    for case, cond in CONDS.items():
        data = generate_input(batch, n, cond, seed=n, case=case)
        passed, message = check_implementation(data, executor_for(device, data, precision)(data))
        assert passed, f"{case}: {message}"


def test_full_precision_is_like_float32(device):
    for data in (dense(1, 4096, device="cuda") * 1e-20, rbf(2, 1536, device="cuda")):
        assert residual(data, executor_for(device, data, "full", width=512)(data)) < 6e-7


@pytest.mark.parametrize("precision", ["fast", "full"])
def test_same_bits_from_a_graph_whatever_the_unread_memory_holds(device, precision):
    data = dense(3, 1412, device="cuda")
    executor = executor_for(device, data, precision, width=384)
    expected = executor(data)
    assert residual(data, expected) < 3e-4
    data += torch.full_like(data, torch.nan).triu(1)
    output, workspace = torch.empty_like(data), data.new_empty(executor.plan.workspace_bytes, dtype=torch.uint8)
    for _ in range(3):
        executor.run(data, output.fill_(torch.nan), workspace.fill_(255))
        assert torch.equal(output, expected)


def test_a_failed_matrix_leaves_the_others_alone(device):
    data = dense(3, 1024, device="cuda")
    data[1, 700, 700] = -1
    factor = executor_for(device, data, "fast", width=256)(data)
    assert not factor[1, 700, 700].isfinite()
    assert residual(data[::2], factor[::2]) < 3e-4
