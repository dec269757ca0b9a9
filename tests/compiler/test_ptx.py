"""The fused kernel as PTX, through NVIDIA's assembler. It needs no GPU: run `make cuda-check`."""

import importlib.metadata
import re
from functools import cache

import pytest
from cuda_cases import CASES, checked, modules

from torchonline.compiler import cuda, primitives
from torchonline.compiler.code import Array, Code
from torchonline.engines.compiled.cuda import fused_source
from torchonline.engines.compiled.spec import make_spec

pytestmark = pytest.mark.skipif(
    bool(cuda.why_not_installed())
    or not any(importlib.metadata.distributions(name="nvidia-nvjitlink")),
    reason="the cuda-check extra is not installed",
)


@cache
def ptx_of(name):
    spec = make_spec(checked(*modules(name), replicas=1)[0], reduced=True)
    return cuda.to_ptx(fused_source(spec), spec.unrolls(1))


def assembled(ptx, card):
    """Machine code for the card. It raises for bad PTX, and for a function that is missing."""
    from cuda.bindings import nvjitlink

    linker, text = nvjitlink.create(1, [f"-arch={card}"]), ptx.encode()
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        return nvjitlink.get_linked_cubin_size(linker)
    finally:
        nvjitlink.destroy(linker)


@pytest.mark.parametrize("name", CASES)
def test_the_assembler_accepts_it(name):
    assert assembled(ptx_of(name), "sm_90") > 0


@pytest.mark.parametrize("card", ["sm_75", "sm_120"])
def test_every_primitive_assembles_for_an_old_and_a_new_card(card):
    def kernel(code: Code, numbers: Array):
        counts = {"where": 3} | dict.fromkeys(TAKE_TWO.split(), 2)
        for place, (name, function) in enumerate(primitives.PRIMITIVES.items()):
            numbers[3 + place] = function(
                *(numbers[j] for j in range(counts.get(name.removeprefix("int_"), 1)))
            )

    ptx = cuda.to_ptx(kernel, unrolls=False)
    assert ".extern" not in ptx and assembled(ptx, card) > 0


TAKE_TWO = "add sub mul truediv lt le eq ne copysign pow fmod hypot atan2 maximum minimum"


def test_the_assembler_refuses_a_missing_function():
    def kernel(code: Code, numbers: Array):
        numbers[0] = code.call("missing", [numbers[0]], "double")

    with pytest.raises(Exception, match="ERROR"):
        assembled(cuda.to_ptx(kernel, unrolls=False), "sm_90")


def test_the_perceptron_job_keeps_its_state_in_registers():
    ptx = ptx_of("perceptron")
    assert "fma.rn.f64" in ptx and not re.findall(r"\.local|\bcall\b", ptx)


def test_a_problem_too_large_for_private_memory_does_without_it():
    assert ".local" not in ptx_of("large")
