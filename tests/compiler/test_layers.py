"""The programs of torch's layers and losses, with their gradients, against torch itself."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiled_cases import checked
from problems import Formula, linear
from torch import nn

from torchonline.compiler import trace
from torchonline.compiler.margins import MarginAnalysis
from torchonline.compiler.program import evaluate

WEIGHTS = torch.tensor([0.5, 2, 1.5, 1], dtype=torch.float64)
EACH = {"reduction": "none"}


def batch_norm():
    layer = nn.BatchNorm1d(4).eval()
    layer.running_mean, layer.running_var = WEIGHTS - 1, WEIGHTS.flip(0)
    return layer


# Each has the mark of whether the theory may take it, and its gradient, for smooth.
LAYERS = {
    **{type(x).__name__: (x, False) for x in (nn.ReLU(), nn.LeakyReLU(), nn.ELU(), nn.CELU(0.5))},
    **{type(x).__name__: (x, False) for x in (nn.Hardtanh(), nn.Softplus(2, 3), nn.PReLU(4))},
    **{type(x).__name__: (x, True) for x in (nn.GELU(), nn.SiLU(), nn.Mish(), nn.Tanh(), nn.GLU())},
    **{type(x).__name__: (x, True) for x in (nn.Sigmoid(), nn.Softmax(-1), nn.LogSoftmax(-1))},
    **{type(x).__name__: (x, True) for x in (nn.LayerNorm(4), nn.RMSNorm(4), nn.GroupNorm(1, 4))},
    "one PReLU": (nn.PReLU(), False),
    "GELU by tanh": (nn.GELU("tanh"), True),
    "BatchNorm": (batch_norm(), True),
    "prod": (lambda x: x.prod(-1, keepdim=True), True),
    "logsumexp": (lambda x: x.logsumexp(-1, keepdim=True), True),
    "winner": (lambda x: x * F.one_hot(x.argmax(-1), 4) + x.max(-1, keepdim=True).values, False),
    "entries": (lambda x: x[:, 1::2] * x[:, 0, None] + x[:, [3, 3]] * (x @ WEIGHTS)[:, None], True),
    "index_select": (lambda x: x.index_select(1, torch.tensor([2, 0, 2])) ** 2, True),
}
LOSSES = {
    "cross_entropy": (lambda x, y: F.cross_entropy(x, y, **EACH), True),
    "classes": (lambda x, y: F.cross_entropy(x, y.argmax(-1), **EACH), False),
    "weighted classes": (
        lambda x, y: F.cross_entropy(
            x, y.argmax(-1), WEIGHTS, ignore_index=1, label_smoothing=0.1, **EACH
        ),
        False,
    ),
    "binary": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y, WEIGHTS, **EACH), False),
    "logits": (
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, y, pos_weight=WEIGHTS, **EACH),
        False,  # vmap writes it with a clamp
    ),
    "mse": (lambda x, y: F.mse_loss(x, y, **EACH), True),
    "l1": (lambda x, y: F.l1_loss(x, y, **EACH), False),
    "huber": (lambda x, y: F.huber_loss(x, y, delta=0.7, **EACH), False),
    "smooth_l1": (lambda x, y: F.smooth_l1_loss(x, y, beta=0.7, **EACH), False),
    "kl_div": (lambda x, y: F.kl_div(x.log_softmax(-1), y, **EACH), True),
    "soft_margin": (lambda x, y: F.soft_margin_loss(x, y, **EACH), True),
    "hinge": (lambda x, y: F.hinge_embedding_loss(x, (y - 0.25).sign(), **EACH), False),
    "multi_margin": (lambda x, y: F.multi_margin_loss(x, y.argmax(-1), **EACH), False),
    "squared multi_margin": (
        lambda x, y: F.multi_margin_loss(x, y.argmax(-1), 2, 0.5, WEIGHTS, **EACH),
        False,
    ),
}


def with_gradients(function, *given):
    """Four numbers for each example, to which the function and all its gradients contribute."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in given]
        output = function(*leaves).reshape(len(given[0]), -1)
        error = output.detach().cos()
        parts = output.detach(), *torch.autograd.grad(output, leaves, error, materialize_grads=True)
    rows = torch.cat([part.flatten(1) for part in parts], 1)
    return rows @ torch.arange(4.0 * rows.shape[1], dtype=torch.float64).sin().reshape(-1, 4)


def assert_traced(formula, is_smooth):
    model = checked(Formula(lambda s: formula(s.field, s.teacher_field)), *linear(20, 4))
    program, generator = trace(model), torch.Generator().manual_seed(1)
    assert program.why_not_compiled is None
    u, v = 2 * torch.randn(2, 64, 4, dtype=torch.float64, generator=generator)
    slots = np.repeat(program.constants[:, None], len(u), 1)
    slots[program.frame.field], slots[program.frame.fixed_field] = u.T, v.T
    evaluate(program.instructions, slots)
    np.testing.assert_allclose(slots[program.frame.change].T, formula(u, v), rtol=1e-9, atol=1e-9)
    assert MarginAnalysis(program, ("field", "fixed_field")).is_smooth == is_smooth


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_with_shared_parameters_and_with_those_of_each_example(name):
    (layer, is_smooth), first = LAYERS[name], nn.Linear(4, 4)
    is_module = isinstance(layer, nn.Module)
    head = nn.Sequential(first, *[layer] * is_module).double().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    shared = {key: x.normal_(generator=generator) for key, x in head.named_parameters()}

    def call(x, *parameters):
        x = torch.func.functional_call(head, dict(zip(shared, parameters, strict=False)), x)
        return x if is_module else layer(x)

    def formula(u, v):
        own = [x + v[:, 0].reshape(-1, *[1] * x.ndim) * x.cos() for x in shared.values()]
        return with_gradients(call, u) + with_gradients(torch.vmap(call), u[:, None], *own)

    assert_traced(formula, is_smooth)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_on_a_batch_and_under_vmap(name):
    loss, is_smooth = LOSSES[name]

    def formula(u, v):
        y = v.softmax(-1)
        each = with_gradients(lambda x: torch.vmap(loss)(x[:, None], y[:, None]), -u)
        return with_gradients(lambda x: loss(x, y), u) + each

    assert_traced(formula, is_smooth)
