"""Compiled rules against the same rules in PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiled_cases import MATRIX, assert_same, both_ways, checked
from problems import Formula, linear, single
from torch import special
from torch.distributions import Normal

import torchonline as to


def masked_scalar(u, v):
    f = u.clone()
    f[v > 0] = 0.25
    return f


def masked_values(u, v):
    f, wrong = torch.zeros_like(u), u * v < 0
    f[wrong] = 2 * v[wrong] - u[wrong]
    f[~wrong] += 1
    return f


def masked_rows(u, v):
    f = v.clone()
    f[u.sum(-1) > 0] = -1.0
    return f


def written_by_column(u, v):
    f = torch.zeros(u.shape, dtype=u.dtype)
    f[..., 0] = u[..., 2]
    f[..., 1:] += v[..., :2]
    return f


def written_through_a_view(u, v):
    f = u * 1
    tail = f[..., 1:]
    tail.mul_(v[..., :1]).clamp_(-1, 1)
    f -= 0.5
    f /= 3
    f.abs_().sqrt_().add_(v, alpha=2).masked_fill_(u > 1, 7).relu_()
    f[..., 0].zero_()
    return torch.mul(f, f.flip(-1) + 1, out=torch.empty_like(f))


def keep(x):
    return x.unsqueeze(-1)


def outer(u, v):
    return keep(u) * v.unsqueeze(-2)


EXPRESSIONS = {
    "arithmetic": lambda u, v: (1 - u) * v / (2 + v * v) - (-u) + 1 / (3 + u.abs()) + u % 1.5,
    "fused": lambda u, v: (
        u.addcmul(u, v, value=2) + u.addcdiv(v, v.exp()) + u.lerp(v, 0.25) + u.hypot(v)
    ),
    "comparisons": lambda u, v: (
        u * (u < v) + v * (u >= 1) + (u <= 0) * v - (v > u).double() + (u != v) * v
    ),
    "logic": lambda u, v: u * ((u > 0) & ~(v > 0) | ((u > 1) ^ (v > 1))) + v * ((u > 0) + (v > 0)),
    "logical": lambda u, v: (
        u * torch.logical_or(u.relu(), (v > 1).logical_not().logical_and(u < -1))
    ),
    "selection": lambda u, v: (
        torch.where(u > v, u, 0.5) + u.maximum(v) - torch.min(u, v) + torch.heaviside(u, v)
    ),
    "clamps": lambda u, v: (
        u.clamp(-1, 0.5) + v.clamp(min=0) + v.clamp_max(1) + u.clamp(max=v) + F.hardtanh(u)
    ),
    "signs": lambda u, v: u.sign() + 2 * to.sgn(v) + u.abs() + u.relu() + F.leaky_relu(v, 0.2),
    "rounding": lambda u, v: (
        u.floor() + 2 * v.ceil() + 4 * u.trunc() + v.long() + u // 0.7 + v.bool()
    ),
    "exponentials": lambda u, v: (
        u.exp()
        + v.expm1()
        + u.abs().log()
        + v.abs().log1p()
        + u.exp2()
        + v.abs().log2()
        + u.abs().log10()
    ),
    "powers": lambda u, v: (
        u**2
        + v**3
        + u.abs() ** 1.7
        + 2**v
        + v.abs().rsqrt()
        + u**-2
        + u**4
        + u.abs() ** v
        + v.abs() ** 0.5
    ),
    "trigonometry": lambda u, v: (
        u.sin()
        + v.cos()
        + u.atan()
        + u.atan2(v)
        + v.tanh().acos()
        + u.tanh().asin()
        + u.sinh()
        + v.cosh()
        + u.tan()
    ),
    "activations": lambda u, v: (
        u.sigmoid() + F.softplus(v, 2, 5) + F.gelu(u) + F.silu(v) + F.elu(u) + F.logsigmoid(v)
    ),
    "gaussian": lambda u, v: (
        u.erf() + v.erfc() + special.ndtr(u) + special.log_ndtr(5 * v) + special.erfcx(u.abs())
    ),
    "softmax": lambda u, v: (
        u.softmax(-1) + v.log_softmax(-1) + u.logsumexp(-1, keepdim=True) + u.cumsum(-1)
    ),
    "reductions": lambda u, v: (
        u
        * keep(
            u.sum(-1)
            + v.mean(-1)
            + u.prod(-1)
            + v.amax(-1)
            + u.min(-1).values
            + v.var(-1)
            + u.std(-1, correction=0)
        )
    ),
    "tests": lambda u, v: u * (u > 1).any(-1, keepdim=True) + v * (v > -1).all(-1, keepdim=True),
    "winner": lambda u, v: (
        v * (torch.arange(3) == u.argmax(-1, keepdim=True)) + keep(v.min(-1).indices)
    ),
    "norms": lambda u, v: (
        F.normalize(u, dim=-1)
        + keep(v.norm(p=1, dim=-1) + v.norm(p=3, dim=-1) + u.norm(p=np.inf, dim=-1))
    ),
    "indexing": lambda u, v: (
        u[..., [2, 0, 1]] * v[..., 1:2] + keep(u[..., -1]) + v.roll(1, -1) + u[..., None, 0]
    ),
    "computed indices": lambda u, v: (
        v.gather(-1, u.argmax(-1, keepdim=True)) * MATRIX[0][u.long().clamp(-3, 2)]
        + F.one_hot(u.argmin(-1), 3)
        + v.scatter(-1, u.argmax(-1, keepdim=True), u)
    ),
    "odds and ends": lambda u, v: (
        (2 * u).floor().div(2).round()
        + u.fmod(0.7)
        + u.copysign(v)
        + u.tanh().mul(0.9).atanh()
        + u.logaddexp(v)
        + F.threshold(u, 0.1, 3)
        + u.sqrt().nan_to_num(2)
        + keep(u.relu().count_nonzero(-1))
    ),
    "periods": lambda u, v: (
        ((10 * u).floor() / 10 % 0.1).sqrt() + (10 * v).floor() / 10 // 0.1 + u % -0.3
    ),
    "distributions": lambda u, v: Normal(0.0, 1.0).cdf(u) + Normal(u, 2.0).log_prob(v),
    "float32 constants": lambda u, v: (
        u.heaviside(torch.ones(1)) + torch.addmm(MATRIX[0], v, MATRIX)
    ),
    "joining": lambda u, v: (
        torch.cat([u[..., :1], v[..., ::2]], -1)
        + torch.stack(v.unbind(-1)[::-1], -1)
        + u[..., :1].repeat(1, 3)
    ),
    "products": lambda u, v: (
        u @ MATRIX
        + keep(v @ MATRIX[0])
        + F.linear(u, MATRIX, MATRIX[1])
        + torch.einsum("...i,ji->...j", v, MATRIX)
    ),
    "constants": lambda u, v: (
        u * MATRIX[0] + u.new_tensor([1, 2, 3]) + torch.full_like(u, 0.5) + np.float64(0.1) * v
    ),
    "outer": lambda u, v: (
        (keep(u) * v.unsqueeze(-2) * MATRIX).sum(-2)
        + (keep(u) @ v.unsqueeze(-2)).diagonal(0, -2, -1)
    ),
    "triangles": lambda u, v: (
        outer(u, v).tril()
        + 2 * outer(v, u).triu_(1)
        + torch.diag_embed(u)
        + outer(u, u).diagonal_scatter(v, 0, -2, -1) * (outer(u, v) > 0).tril(-1)
    ).sum(-1),
    "along an episode": lambda u, v: (
        u.cumprod(-1)
        + (v > 0).cumprod(-1)
        + F.pad(u[..., 1:], (1, 0), value=0.5)
        + F.pad(v, (-1, 1))
    ),
    "computed indices on another axis": lambda u, v: (
        (x := outer(u, v)).gather(-2, best := x.argmax(-2, keepdim=True))
        + x.gather(-2, best[..., :1])
        + MATRIX * x.scatter(-2, best, 0.5)
        + x.scatter_add(-2, best[..., :2], x.mT)
    ).sum(-1),
    **{
        f.__name__: f
        for f in (
            masked_scalar,
            masked_values,
            masked_rows,
            written_by_column,
            written_through_a_view,
        )
    },
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_what_people_write(name):
    assert_same(EXPRESSIONS[name])


@pytest.mark.parametrize(
    "function",
    [
        torch.exp,
        torch.tanh,
        torch.erf,
        torch.erfc,
        special.erfcx,
        special.log_ndtr,
        torch.sigmoid,
        torch.relu,
        lambda x: x.clamp(-1, 1),
    ],
)
def test_functions_keep_relative_accuracy_and_nan_everywhere(function):
    sizes = torch.cat(
        [torch.logspace(-12, 2.8, 93, dtype=torch.float64), torch.tensor([0, np.inf, np.nan])]
    )
    u = torch.cat([sizes, -sizes]).reshape(64, 3)
    rule = checked(Formula(lambda s: function(s.field)), *linear(20, 3))
    np.testing.assert_allclose(*both_ways(rule, u, u), rtol=2e-12, atol=1e-300)


@pytest.mark.parametrize(
    "activation",
    [
        torch.tanh,
        torch.sigmoid,
        F.softplus,
        F.gelu,
        F.silu,
        F.elu,
        torch.nn.ELU(0.5, inplace=True),
        F.logsigmoid,
        F.leaky_relu,
        F.hardtanh,
        torch.nn.ReLU(inplace=True),
        lambda u: u**3 / (1 + u.abs()),
    ],
)
def test_slopes_of_callable_activations(activation):
    student, teacher = single(20, 3, activation=activation)
    u = 2 * torch.randn(64, 3, dtype=torch.float64)
    compiled, _ = both_ways(checked(Formula(lambda s: s.slope), student, teacher), u, u)
    np.testing.assert_allclose(
        compiled, (activation(u + 1e-6) - activation(u - 1e-6)) / 2e-6, atol=1e-7
    )
