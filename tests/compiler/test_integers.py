"""Integers keep all their 64 bits, in machine code and where the theory looks for jumps."""

import numpy as np
import pytest
import torch
from compiled_cases import both_ways, checked
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import Formula, fit, linear, single

import torchonline as to
from torchonline.compiler import trace
from torchonline.compiler.program import evaluate

TABLE = torch.tensor([2**62 + 1, -3, 2**53 + 1])


def masked(a):
    a = a.clone()
    a[a % 3 == 1] = 2**60 + 1
    return a


OF_ONE = [
    torch.neg, torch.abs, torch.sign, masked,
    lambda a: a * 6364136223846793005 + 1442695040888963407,
    lambda a: a + 1,
    lambda a: a**5,
    lambda a: (-1) ** a + 2 ** (a % 66 - 1),
    lambda a: a // 1000003,
    lambda a: a // -1,
    lambda a: a % (2**61 - 1),
    lambda a: torch.div(a, -7, rounding_mode="trunc") + a.fmod(-11),
    lambda a: a.clamp(-(2**55) - 1, 2**54 + 1),
    lambda a: a.int().long() - a.to(torch.uint8),
    lambda a: torch.addcmul(a.int(), a.int(), a.int(), value=3).long(),
    lambda a: (a.double() / 3).long(),
    lambda a: a.cumsum(-1) + a.prod(-1, keepdim=True),
    lambda a: a - a.amax(-1, keepdim=True) + (a + torch.arange(3)).argmin(-1, keepdim=True),
    lambda a: torch.cat([a[:, :2], TABLE[:1].expand(len(a), 1)], -1) @ TABLE.diag(),
    lambda a: (a[:, :1] + a % 3).sort(-1).values + a.scatter_add(-1, a[:, :1] % 3, a[:, :1]),
    lambda a: TABLE[a % 3] + a.gather(-1, a % 2),
]  # fmt: skip
OF_TWO = [
    torch.add, torch.sub, torch.mul, torch.maximum,
    lambda a, b: torch.where(a < a + b % 2, a, b),
    lambda a, b: (a == a + b % 2) + 2 * (a >= b),
    lambda a, b: a // torch.where(b == 0, 5, b) + a % torch.where(b == 0, 5, b),
]  # fmt: skip


def assert_same_digits(expression):
    def digits(s):
        whole = expression((s.field * 1e17).long() + 1, (s.teacher_field * 1e3).long())
        return (whole % 1009).double()

    model = checked(Formula(digits), *linear(20, 3))
    u, v = torch.randn(2, 200, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    compiled, expected = both_ways(model, u, v)
    np.testing.assert_array_equal(compiled, expected)
    program = trace(model)  # as the theory runs it
    slots = np.tile(program.constants[:, None], len(u))
    slots[program.frame.field], slots[program.frame.fixed_field] = u.T, v.T
    evaluate(program.instructions, slots)
    np.testing.assert_array_equal(slots[program.frame.change].T, expected)


@pytest.mark.parametrize("part", range(7))  # one long program takes longer to compile
def test_every_operation_is_exact_on_large_and_on_small_integers(part):
    def everything(a, b):
        of_one = sum(f(x) for f in OF_ONE[part::7] for x in (a, b % 99))
        return of_one + sum(f(a, b) for f in OF_TWO[part::7])

    assert_same_digits(everything)


@settings(max_examples=5)
@given(st.sampled_from(OF_TWO), st.lists(st.sampled_from(OF_ONE), min_size=4, max_size=4))
def test_chains_of_operations_are_exact(join, f):
    assert_same_digits(lambda a, b: f[0](join(f[1](f[2](b)), f[3](a))))


@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_a_cube_of_the_examples_number_keeps_its_parity(engine):
    class Counting(to.StatefulRule):
        def initial_state(self, units):
            return torch.zeros(1)

        def step(self, s, state):
            number = (s.t * 20).round().long()  # small at the times of the rule's checks
            return s.target, state + number * number * number % 2

    result = fit(single(20), Counting(), 20_000, [20_000], engine=engine, backend="compiled")
    assert (result.simulation.rule_state == 200_000).all()


@pytest.mark.parametrize("parity", [lambda k: k % 2, lambda k: k & 1])
def test_the_theory_finds_a_window_behind_large_integers(parity):
    def window(s):
        centre = parity((s.field > 99).long() + 2**60 + 1).double()
        return 1e3 * ((s.teacher_field - centre).abs() < 1e-3) * s.teacher_field

    student, teacher = single()
    found = to.theory.solve(student, teacher, Formula(window), [0, 1], method="numeric")
    assert float(found.R.diff("t")[0]) == pytest.approx(2 * np.exp(-0.5) / np.sqrt(2 * np.pi), 1e-4)


def test_a_truncated_quotient_is_first_rounded_to_float32():
    model = checked(
        Formula(lambda s: torch.div(s.field.float(), 0.1, rounding_mode="trunc")), *linear(20, 3)
    )
    u = torch.arange(30.0, dtype=torch.float64).reshape(10, 3)
    np.testing.assert_array_equal(*both_ways(model, u, u))
