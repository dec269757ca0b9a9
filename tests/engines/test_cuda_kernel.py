"""The fused kernel without a GPU: its own instructions, run on the CPU one thread after another."""

import re

import numpy as np
import pytest
import torch
from cuda_cases import CASES, assert_fused_follows_cpu, checked, modules
from cuda_pretence import pretended_gpu

import torchonline as to
from torchonline.compiler import CannotCompile, cpu, cuda
from torchonline.compiler.code import I64, Array, constant
from torchonline.engines import selection
from torchonline.engines.compiled import cuda as fused
from torchonline.engines.compiled.spec import make_spec

THREAD = np.zeros(1, np.int64)


def thread_number(code):
    address = code.emit(f"inttoptr {constant(code, THREAD.ctypes.data, I64)} to ptr")
    return Array(code, address, I64)[0]


class KernelOnHost:
    def __init__(self, source, unrolls, device):
        self.kernel = cpu.CpuKernel(source, unrolls)

    def __call__(self, threads, *arguments):
        values = [x.numpy() if torch.is_tensor(x) else x for x in arguments]
        for THREAD[0] in reversed(range(threads + 2)):  # a block has spare threads
            self.kernel(*values)


@pytest.fixture
def on_host(monkeypatch):
    monkeypatch.setattr(cuda, "thread_number", thread_number)
    monkeypatch.setattr(cuda, "CudaKernel", KernelOnHost)
    yield
    fused._fused_kernel.cache_clear()
    fused._sample_kernel.cache_clear()


@pytest.mark.parametrize("name", CASES)
def test_it_follows_the_cpu_kernel(name, on_host):
    assert_fused_follows_cpu(name, "cpu", replicas=3, examples=200)


def test_a_sweep_over_eta_and_size_needs_no_new_kernel():
    def spec(size, rule):
        return make_spec(checked(to.Student(size), to.Teacher(size), rule, 1)[0], reduced=True)

    first = spec(100, to.PerceptronRule(0.2))
    assert first == spec(3000, to.PerceptronRule(0.7))
    assert first != spec(100, to.AdaTron(0.2))


def test_a_kernel_that_gives_other_answers_than_torch_is_refused(on_host, monkeypatch):
    monkeypatch.setattr(KernelOnHost, "__call__", lambda *arguments: None)
    with pytest.raises(CannotCompile, match="does not give the answers"):
        fused.FusedOverlap(*checked(*modules("perceptron"), replicas=2))


def test_only_an_explicit_choice_takes_the_fused_kernel(monkeypatch):
    monkeypatch.setattr(cuda, "why_not_installed", lambda: None)
    with pretended_gpu():
        model, _ = checked(*modules("perceptron", "cuda"), replicas=2)
        for engine in selection.ENGINES:
            assert selection.choose(model, engine, "auto").backend == "torch"
        assert selection.choose(model, "auto", "compiled") is fused.FusedOverlap
        with pytest.raises(ValueError, match="weights engine is not compiled for cuda"):
            selection.choose(model, "weights", "compiled")


def test_without_the_cuda_extra_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(cuda, "_PACKAGES", ("a-package-that-is-missing",))
    with pretended_gpu(), pytest.raises(ValueError, match=re.escape('pip install ".[cuda]"')):
        to.Trainer(*modules("perceptron", "cuda"), backend="compiled")
