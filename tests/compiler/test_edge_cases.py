"""Compiled code equals torch at zeros of either sign, infinities, NaN, and integers that wrap."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiled_cases import at_edges
from problems import Formula, fit, single
from torch import special


def whole(x, dtype=torch.int64):
    return x.nan_to_num(0).clamp(-300, 300).long().to(dtype)


def keep(x):
    return x.unsqueeze(-1).expand(-1, 3)


def of_one(function):
    return lambda u, v: function(u)


OF_ONE = "sqrt exp exp2 expm1 log log1p log2 log10 floor ceil trunc round erf erfc sin cos tan asin"
OF_ONE += " acos atan sinh cosh tanh atanh neg abs reciprocal rsqrt sign sigmoid relu isnan square"
OF_ONE += " isinf isfinite signbit frac"
OF_TWO = "add sub mul div atan2 hypot floor_divide copysign maximum minimum pow"
OF_TWO += " logaddexp heaviside lt le eq ne logical_and logical_or logical_xor fmax fmin xlogy"
ACTIVATIONS = [F.leaky_relu, F.hardtanh, F.elu, F.softplus, F.logsigmoid, special.erfcx]
ACTIVATIONS += [special.ndtr, special.log_ndtr, F.celu, F.hardshrink, F.softshrink, F.hardswish]
ACTIVATIONS += [F.mish]
STEPS = torch.tensor([-1, 0, 0.5, 3], dtype=torch.float64)
CASES = {
    **{name: of_one(getattr(torch, name)) for name in OF_ONE.split()},
    **{name: getattr(torch, name) for name in OF_TWO.split()},
    **{function.__name__: of_one(function) for function in ACTIVATIONS},
    **{f"power {n}": lambda u, v, n=n: u**n for n in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5)},
    # Where the quotient overflows, torch's own answer depends on the length of the tensor.
    "fmod": lambda u, v: torch.where((u / v).isinf() & (v != 0), 0.0, u.fmod(v)),
    "remainder": lambda u, v: torch.where((u / v).isinf() & (v != 0), 0.0, u % v),
    "the sign of a constant zero": lambda u, v: torch.copysign(u, torch.tensor(-0.0)),
    "the sign of a computed zero": lambda u, v: torch.copysign(u, (0 * u * v).nan_to_num(0)),
    "the sign of an integer zero": lambda u, v: torch.copysign(v, -whole(u)),
    "the sign of a product of integers": lambda u, v: 1 / (whole(u) * whole(v)).double(),
    "division by a constant zero": lambda u, v: u // 0,
    "truncating division": lambda u, v: torch.div(u, v, rounding_mode="trunc"),
    "negative powers of an integer": lambda u, v: 2 ** -whole(u / 20),
    "integer quotients": lambda u, v: whole(u) // 7 + whole(v) % -7,
    **{
        f"{dtype} wraps": lambda u, v, dtype=dtype: (
            whole(u, dtype) * whole(v, dtype) * 100 * 100
            - whole(u, dtype)
            + (-whole(v, dtype)) ** 2
        )
        for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)
    },
    "a sum of small integers": lambda u, v: keep(whole(u, torch.int8).sum(-1)),
    "float32 overflows": lambda u, v: u.float() * v.float(),
    "a comparison in float32": lambda u, v: u.float() <= 1e-50,
    "truth": lambda u, v: u.bool() + v.bool(),
    "huber": lambda u, v: F.huber_loss(u, v, reduction="none", delta=0.7),
    "smooth_l1": lambda u, v: F.smooth_l1_loss(u, v, reduction="none", beta=0.7),
    "mse": lambda u, v: F.mse_loss(u, v, reduction="none"),
    "logits": lambda u, v: F.binary_cross_entropy_with_logits(u, v, reduction="none"),
    "probabilities": lambda u, v: F.binary_cross_entropy(
        *(x.nan_to_num(0).clamp(0, 1) for x in (u, v)), reduction="none"
    ),
    "clamp": lambda u, v: u.clamp(v, v + 1),
    "nan_to_num": lambda u, v: u.nan_to_num(2.0),
    "where": lambda u, v: torch.where(u > 0, u, v),
    "logsumexp": lambda u, v: keep(u.logsumexp(-1)),
    "softmax": lambda u, v: u.softmax(-1),
    "log_softmax": lambda u, v: u.log_softmax(-1),
    "amax": lambda u, v: keep(u.amax(-1)),
    "argmin": lambda u, v: keep(u.argmin(-1)),
    "cumsum": lambda u, v: u.cumsum(-1),
    "sort": lambda u, v: u.sort(-1).values + u.sort(dim=-1, descending=True, stable=True).indices,
    "kthvalue": lambda u, v: keep(u.kthvalue(2).values) + u.topk(2).values[:, 1:],
    "median": lambda u, v: keep(u.median(-1).values),
    "cummax": lambda u, v: u.cummax(-1).values + u.cummin(-1).indices,
    "bucketize": lambda u, v: torch.bucketize(u, STEPS) + 9 * torch.bucketize(u, STEPS, right=True),
    "decimals": lambda u, v: u.clamp(-1e9, 1e9).round(decimals=-1),
    "scatter": lambda u, v: v.scatter(-1, u.argsort(dim=-1, stable=True)[:, :2], 7.0),
    "scatter_add": lambda u, v: v.scatter_add(-1, (u > 0).long(), u),
    "norm": lambda u, v: keep(u.norm(dim=-1)),
}


@pytest.mark.parametrize("name", CASES)
def test_every_pair_of_edges(name):
    compiled, expected = at_edges(CASES[name])
    np.testing.assert_allclose(compiled, expected, rtol=1e-11, atol=1e-300)


@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_a_schedule_of_integer_powers_stops_learning_as_in_torch(engine):
    """torch makes 2 ** −1 zero for integers. The checks' sample times end before t = 200."""
    rule = Formula(lambda s: s.target * 2 ** -(s.t / 200).long())
    result = fit(single(20), rule, 400, [200, 400], engine=engine, backend="compiled")
    assert np.ptp(result.simulation.Q.values) == 0
