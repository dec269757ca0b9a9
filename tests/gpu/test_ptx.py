"""The PTX itself: its operations, its registers and planted faults. These need `--emulated`."""

import re
from itertools import product

import numpy as np
import pytest
import torch
from compiled_cases import EDGES
from cuda_cases import checked, modules
from cuda_pretence import GPU
from emulation import assembled

import torchonline as to
from torchonline.compiler import cpu, cuda, primitives
from torchonline.compiler.code import Code
from torchonline.compiler.lanes import F64, Array, Lanes
from torchonline.engines.compiled import cuda as fused
from torchonline.engines.compiled.spec import make_spec

TAKE_TWO = "add sub mul truediv lt le eq ne copysign pow fmod hypot atan2 maximum minimum"
OPERANDS = {"where": 3} | dict.fromkeys(TAKE_TWO.split(), 2)
ROW = 3 + len(primitives.PRIMITIVES)


def every_primitive(code: Code, numbers: Array, count: Lanes):
    """In each of `count` rows, the first three numbers are the operands."""
    for row in code.rolled(0, count):
        own = numbers + row * ROW
        for place, (name, function) in enumerate(primitives.PRIMITIVES.items()):
            operands = (own[j] for j in range(OPERANDS.get(name.removeprefix("int_"), 1)))
            own[3 + place] = function(*operands)


def on_one_thread(code: Code, numbers: Array, count: Lanes):
    with code.when(cuda.thread_number(code) == 0):
        every_primitive(code, numbers, count)


def test_every_primitive_gives_the_answers_of_the_cpu():
    operands = [*product(EDGES, EDGES, [0.7]), *np.random.default_rng(0).normal(0, 2, (200, 3))]
    expected = np.pad(operands, ((0, 0), (0, ROW - 3)))
    got = torch.from_numpy(expected).to(GPU)
    cpu.CpuKernel(every_primitive, False)(expected, len(expected))
    cuda.CudaKernel(on_one_thread, False, GPU)(1, got, len(got))
    for name, ours, theirs in zip(
        primitives.PRIMITIVES, got.cpu().numpy().T[3:], expected.T[3:], strict=True
    ):
        if name.startswith("int_") or name == "to_bits":
            np.testing.assert_array_equal(ours.view(np.int64), theirs.view(np.int64), name)
        else:
            np.testing.assert_allclose(ours, theirs, rtol=1e-14, atol=1e-322, err_msg=name)


def test_a_table_is_aligned_for_loads_of_two_entries():
    order = np.random.default_rng(0).permutation(600)

    def kernel(code: Code, numbers: Array):
        with code.when(cuda.thread_number(code) == 0):
            table = code.table(order)
            for j in code.rolled(0, 600, 2):
                numbers[table[j]], numbers[table[j + 1]] = j.to(F64), -1.0

    got = torch.zeros(600, dtype=torch.float64, device=GPU)
    cuda.CudaKernel(kernel, False, GPU)(1, got)
    assert got.cpu()[order[::2]].tolist() == list(range(0, 600, 2))


@pytest.mark.parametrize("card", ["sm_75", "sm_120"])
def test_every_primitive_assembles_for_an_old_and_a_new_card(card):
    ptx = cuda.to_ptx(on_one_thread, unrolls=False)
    assert ".extern" not in ptx and card in assembled(ptx, card)


@pytest.mark.parametrize("name", ["perceptron", "two layers", "dnp", "large"])
def test_no_register_is_spilled(name, driver):
    """With `-s` it prints the counts of docs/gpu.md."""
    spec = make_spec(checked(*modules(name), replicas=1)[0], reduced=True)
    ptx = cuda.to_ptx(fused.fused_source(spec), spec.unrolls(1))
    report = driver.reports.get(ptx) or assembled(ptx)
    print(name, re.search(r"\d+ registers", report)[0])
    assert ".local" not in ptx and " 0 bytes stack frame, 0 bytes spill stores" in report


# What is replaced in the perceptron's PTX, by what, and the cause that is then given.
FAULTS = {
    "arithmetic": (r"sqrt\.rn\.f64", "abs.f64", "did not follow the CPU kernel"),
    "random numbers": (r"xor\.b64", "or.b64", "did not follow the CPU kernel"),
    "one block only": (r"%ctaid\.x", "0", "a race"),
    "a spare thread": (r"setp\.ge\.s64(?=\s+%p1,)", "setp.gt.s64", "out of bounds"),
    "a misaligned store": (r"(st\.global\.b64\s+\[%\w+)\+256\]", r"\1+260]", "misaligned"),
    "an unknown instruction": (r"sqrt\.rn\.f64", "root.f64", "INVALID_PTX"),
    "a missing function": (r"\bret;", "call.uni missing, ();\nret;", "INVALID_PTX"),
}


@pytest.fixture
def plant(monkeypatch):
    to_ptx = cuda.to_ptx

    def plant(old, new, unrolled=True):
        """The kernel that trains is unrolled here, and the one that only asks the rule is not."""

        def faulty(source, unrolls):
            ptx, count = re.subn(old, new, sound := to_ptx(source, unrolls))
            assert count or unrolls != unrolled
            return ptx if unrolls == unrolled else sound

        monkeypatch.setattr(cuda, "to_ptx", faulty)
        cached = "_fused_kernel" if unrolled else "_sample_kernel"
        monkeypatch.setattr(fused, cached, getattr(fused, cached).__wrapped__)

    return plant


def trainer(**options):
    return to.Trainer(*modules("perceptron", "cuda"), replicas=300, seed=1, theory=None, **options)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_auto_falls_back_with_one_warning(fault, plant, driver):
    *edit, cause = FAULTS[fault]
    plant(*edit)
    with pytest.warns(UserWarning, match="slower torch back end.*Pass backend") as said:
        result = trainer().fit(0.002, times=2)
    assert len(said) == 1 and cause in f"{said[0].message} {driver.faults}"
    assert result.simulation.equals(trainer(backend="torch").fit(0.002, times=2).simulation)


def test_an_explicit_choice_is_refused_if_the_kernel_is_faulty(plant):
    plant(*FAULTS["arithmetic"][:2])
    with pytest.raises(ValueError, match="did not follow the CPU kernel"):
        trainer(backend="compiled").fit(0.002, times=2)


def test_a_rule_that_gives_other_answers_than_in_torch_is_refused(plant):
    plant(r"mul\.rn\.f64", "add.rn.f64", unrolled=False)
    with pytest.raises(ValueError, match="does not give the answers"):
        trainer(backend="compiled").fit(0.002, times=2)
