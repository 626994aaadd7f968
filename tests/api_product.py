"""An operation with two inputs that broadcast and one result, to test what all operations share."""

import torch

from fastchol.api.operation import Operation


class Product(Operation):
    def check(self, A, B, scale):
        assert A.shape[-1] == B.shape[-2]

    def compute(self, A, B, scale):
        return (scale * A @ B,)

    def empty(self, A, B, scale):
        return (A.new_empty(*torch.broadcast_shapes(A.shape[:-2], B.shape[:-2]), A.shape[-2], B.shape[-1]),)

    def is_row_major(self, A, B, scale):
        return False

    def saved(self, inputs, results):
        return inputs

    def gradients(self, saved, incoming, needed, scale):
        (A, B), (gradient,) = saved, incoming
        of_A = product(gradient, B.mT, scale) if needed[0] else None
        return of_A, product(A.mT, gradient, scale) if needed[1] else None

    def tangents(self, saved, incoming, scale):
        return (product(incoming[0], saved[1], scale) + product(saved[0], incoming[1], scale),)


PRODUCT = Product("test_product(Tensor A, Tensor B, float scale) -> Tensor")


def product(A, B, scale=2.0):
    return PRODUCT(A, B, scale)[0]
