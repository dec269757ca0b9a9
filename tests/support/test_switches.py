"""The tables of switches say where torch's operations really jump or kink."""

import pytest
import torch
from torch.nn import functional

from torchonline._support.switches import JUMPS, KINKS, STEPS, listed_name, switches_of
from torchonline._support.torch_internals import DispatchMode, named_arguments, operation_name

STEP = 1e-3
X = torch.arange(-4.00031, 4, STEP, dtype=torch.float64)
Y, EDGES = 1.7 - 0.3 * X, torch.tensor([-1.2, 0.4], dtype=torch.float64)
THREE = torch.stack([X, Y, 0.9 - X], 1)
CALLS = [
    *((f, X) for f in (torch.sign, torch.signbit, torch.ceil, torch.frac, torch.round, torch.abs)),
    *((f, X, Y) for f in (torch.gt, torch.remainder, torch.floor_divide, torch.fmin, torch.max)),
    *((f, X) for f in (functional.hardsigmoid, functional.hardswish, functional.relu6)),
    *((f, X, 0.6) for f in (functional.hardshrink, functional.softshrink, functional.elu)),
    *((f, THREE, 1) for f in (torch.argmax, torch.argmin, torch.amax, torch.amin)),
    (torch.Tensor.long, X),
    (torch.atan2, X, -Y),
    (torch.copysign, Y, X),
    (torch.clamp, X, -Y, Y),
    (torch.threshold, X, 0.3, 2),
    (functional.softplus, X, 2, 1),
    (torch.bucketize, X, EDGES),
    (torch.searchsorted, EDGES, X),
    (torch.linalg.vector_norm, THREE, torch.inf, 1),
    (lambda x: x.round(decimals=1), X),
    (lambda x: x.div(0.7, rounding_mode="trunc"), X),
    (lambda x: x.median(1).values, THREE),
]


class Listing(DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = named_arguments(func, args, kwargs or {})
        self.name = listed_name(operation_name(func), given)
        self.switches = switches_of(self.name, given)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].__name__)
def test_an_operation_is_smooth_between_its_switches(call):
    with Listing() as listed:
        answer = call[0](*call[1:])
    answer, is_crossed = answer.double(), torch.zeros(len(X) - 1, dtype=torch.bool)
    for value, level, period in listed.switches:
        gap = (value - level).reshape(len(X), -1)
        side = gap.sign() if period is None else (gap.T / period).T.floor()
        is_crossed |= side.diff(dim=0).any(1)
        if period is None:  # a gap that only touches 0 has a kink there
            is_crossed[1:] |= (gap.diff(2, 0).abs() > 0.01 * STEP).any(1)
    is_rough = answer.diff(2).abs() > 0.01 * STEP
    assert is_rough.any() and is_crossed.double().mean() < 0.02
    assert (is_crossed[1:] | is_crossed[:-1])[is_rough].all()
    is_flat, has_jumps = not answer.diff()[~is_crossed].any(), answer.diff().abs().max() > 10 * STEP
    assert listed.name in (STEPS if is_flat else JUMPS if has_jumps else KINKS)
