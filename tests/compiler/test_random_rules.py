"""Random rules made of the supported operations: machine code against PyTorch."""

import numpy as np
import torch
import torch.nn.functional as F
from compiled_cases import MATRIX, both_ways, checked
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import Formula, linear
from torch import special

UNARY = [
    torch.abs, torch.tanh, torch.sigmoid, torch.erf, torch.erfc, torch.relu, torch.sign, torch.neg,
    F.softplus, special.ndtr,
    lambda x: special.log_ndtr(x.clamp(-30, 30)),
    lambda x: x.clamp(max=3).exp(),
    lambda x: (x.abs() + 0.1).log(),
    lambda x: x.square().add(1).sqrt(),
    lambda x: x.softmax(-1),
    lambda x: x.flip(-1),
    lambda x: x[..., :1].expand_as(x),
    lambda x: x * x.norm(dim=-1, keepdim=True),
    lambda x: x - x.mean(-1, keepdim=True),
    lambda x: x.amax(-1, keepdim=True).expand_as(x),
    lambda x: x @ MATRIX,
    lambda x: x.clone().mul_(0.3).add_(1),
    lambda x: (x + 0.123) % 0.7,
    lambda x: (3 * x + 0.123).floor(),
    lambda x: ((50 * x + 0.123).clamp(-999, 999).long().to(torch.int8) * 3).double() / 100,
    lambda x: (2 ** (x + 0.123).clamp(-3, 3).long()).double(),
]  # fmt: skip
BINARY = [
    torch.add, torch.sub, torch.mul, torch.maximum, torch.logaddexp,
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a > b + 0.123, a, 2 * b),
    lambda a, b: torch.copysign(a, b + 0.123),
]  # fmt: skip
SIGNALS = {
    "field": lambda s: s.field,
    "target": lambda s: s.target,
    "Q": lambda s: s.Q,
    "R_J": lambda s: s.R_J,
    "t": lambda s: (s.t / 50).expand_as(s.field),
    "randn": lambda s: s.randn(3),
    "rand": lambda s: s.rand(3),
}


def threshold(level):
    return lambda a, b: a * (b <= level)


def window(level, width):
    return lambda a, b: a * ((level < b) & (b < level + width))


levels = st.integers(-20, 20).map(lambda tenths: tenths / 10 + 0.0123)
of_two = (
    st.sampled_from(BINARY)
    | st.builds(threshold, levels)
    | st.builds(window, levels, st.sampled_from([0.01, 0.3, 2]))
)
trees = st.recursive(
    st.sampled_from(list(SIGNALS)),
    lambda inner: st.tuples(st.sampled_from(UNARY), inner) | st.tuples(of_two, inner, inner),
    max_leaves=6,
)


def evaluate(tree, s):
    if isinstance(tree, str):
        return SIGNALS[tree](s)
    return tree[0](*(evaluate(part, s) for part in tree[1:]))


@settings(max_examples=80)
@given(st.tuples(of_two, trees, trees))
def test_compiled_code_gives_torchs_answers(tree):
    model = checked(Formula(lambda s: evaluate(tree, s)), *linear(20, 3))
    generator = torch.Generator().manual_seed(1)
    u, v = 2 * torch.randn(2, 1000, 3, dtype=torch.float64, generator=generator)
    np.testing.assert_allclose(*both_ways(model, u, v), rtol=1e-8, atol=1e-11)
