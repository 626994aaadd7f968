"""One of the two CPU processes of the `DTensor` test: `python api_rank.py STORE_FILE RANK`."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import fastchol
from api_functions import system
from api_inputs import assert_near, definite
from api_product import product


def check_without_communication(mesh, placement, upper):
    A = definite(5, 2, 4)  # uneven along the first dimension
    A[4, 0, 2, 2] = -1
    weights = definite(5, 2, 4, seed=1)
    sharded, local_weights = (distribute_tensor(each, mesh, [placement]) for each in (A, weights))
    with CommDebugMode() as communication:
        L, info = fastchol.cholesky_ex(sharded.requires_grad_(), upper=upper)
        L.backward(local_weights)
    assert communication.get_total_counts() == 0
    assert L.placements == info.placements == sharded.grad.placements == (placement,)
    expected = torch.linalg.cholesky_ex(A.requires_grad_(), upper=upper).L
    expected.backward(weights)
    assert info.full_tensor().tolist() == [[0, 0]] * 4 + [[3, 0]]
    assert_near(L.full_tensor()[:4], expected[:4])
    assert_near(sharded.grad.full_tensor()[:4], A.grad[:4])


def check_a_broadcast_input(mesh):
    A, B = definite(4).requires_grad_(), definite(5, 4).requires_grad_()
    shared, sharded = distribute_tensor(A, mesh, [Replicate()]), distribute_tensor(B, mesh, [Shard(0)])
    with CommDebugMode() as communication:
        result = product(shared, sharded)
    assert communication.get_total_counts() == 0 and result.placements == (Shard(0),)
    assert_near(result.full_tensor(), product(A, B))
    result.sum().backward()
    product(A, B).sum().backward()
    assert_near(shared.grad.full_tensor(), A.grad)
    assert_near(sharded.grad.full_tensor(), B.grad)


def check_the_other_functions(mesh):
    A, B = system(5, 4)
    calls = [
        lambda A, B: fastchol.solve_triangular(A, B, upper=True),
        lambda A, B: fastchol.cholesky_solve(B, A),
        lambda A, B: fastchol.cholesky_inverse(A),
        fastchol.spd_solve,
        lambda A, B: fastchol.cholesky_of_inverse(A),
        lambda A, B: fastchol.cholesky_jittered(A, relative=True).L,
    ]
    for call in calls:
        whole, sharded = A.clone().requires_grad_(), distribute_tensor(A, mesh, [Shard(0)]).requires_grad_()
        expected, sides = call(whole, B), distribute_tensor(B, mesh, [Shard(0)])
        weights = distribute_tensor(expected.detach().contiguous(), mesh, [Shard(0)])
        with CommDebugMode() as communication:
            (result := call(sharded, sides)).backward(weights)
        assert communication.get_total_counts() == 0 and result.placements == sharded.grad.placements == (Shard(0),)
        assert_near(result.full_tensor(), expected)
        assert_near(sharded.grad.full_tensor(), *torch.autograd.grad(expected, whole, expected))


def main(store, rank):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=int(rank))
    mesh = init_device_mesh("cpu", (2,))
    A = definite(4, 6)
    expected = torch.linalg.cholesky(A)
    sharded = distribute_tensor(A, mesh, [Shard(0)])
    compiled = torch.compile(fastchol.cholesky, fullgraph=True, backend="aot_eager")
    assert_near(compiled(sharded).full_tensor(), expected)
    assert fastchol.explain(sharded) == fastchol.explain(A)
    for placement in (Shard(0), Shard(1), Replicate()):
        for upper in (False, True):
            check_without_communication(mesh, placement, upper)
    gathered = fastchol.cholesky(distribute_tensor(A, mesh, [Shard(2)]))
    assert gathered.placements == (Replicate(),)
    assert_near(gathered.to_local(), expected)
    check_a_broadcast_input(mesh)
    check_the_other_functions(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
