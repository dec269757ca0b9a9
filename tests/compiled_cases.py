"""Runs one rule as machine code and in PyTorch."""

from dataclasses import replace

import numpy as np
import torch
from problems import Formula, linear

from torchonline.compiler.checking import run_alone
from torchonline.compiler.tracer import given_parts
from torchonline.dynamics.building import build_model
from torchonline.dynamics.config import Config
from torchonline.engines.compiled.spec import compilable_program

MATRIX = torch.tensor([[1.0, 2, 0], [0.5, -1, 3], [0, 0.25, 1]])  # float32, as people write it
EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -3, 127, 200, -129, 1e-310, 1e300, np.inf, -np.inf, np.nan]


def checked(rule, student, teacher):
    return build_model(Config(student, teacher, rule))


def both_ways(model, u, v):
    """f for the fields u and v, [count, units], from machine code and from PyTorch."""
    program, rows = compilable_program(model), torch.arange(len(u)) % len(model.sample.field)
    parts = {name: part[rows] for name, part in given_parts(model).items()}
    parts |= {"field": u, "fixed_field": v}
    given = torch.cat(list(parts.values()), 1).numpy()
    slots = np.tile(program.constants, (len(u), 1))
    slots[:, : given.shape[1]] = given
    run_alone(program)(slots)
    del parts["memory"]
    return slots[:, program.frame.change], model(replace(model.sample, **parts)).change.numpy()


def assert_same(expression, rtol=1e-11):
    model = checked(Formula(lambda s: expression(s.field, s.teacher_field)), *linear(20, 3))
    generator = torch.Generator().manual_seed(1)
    u, v = 2 * torch.randn(2, 64, 3, dtype=torch.float64, generator=generator)
    np.testing.assert_allclose(*both_ways(model, u, v), rtol=rtol, atol=1e-11)


def at_edges(expression):
    """Both answers for every pair of EDGES. The rule's checks see only ordinary numbers."""
    is_checked = False

    def formula(s):
        f = expression(s.field, s.teacher_field).double()
        return f if is_checked else f.nan_to_num(0, 0, 0)

    model = checked(Formula(formula), *linear(20, 3))
    is_checked = True
    u, v = torch.cartesian_prod(*[torch.tensor(EDGES, dtype=torch.float64)] * 2).T
    return both_ways(model, torch.stack([u, v, u], 1), torch.stack([v, u, u], 1))
