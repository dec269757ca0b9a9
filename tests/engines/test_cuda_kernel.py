"""The fused kernel without a GPU: in the simulator, through numba-cuda's compiler, and as PTX."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda_cases import CASES, assert_fused_follows_cpu, checked, modules
from cuda_pretence import pretended_gpu

import torchonline as to
from torchonline.compiler import CannotLower
from torchonline.engines import selection
from torchonline.engines.compiled.cuda import launch
from torchonline.engines.compiled.cuda.overlap import FusedOverlap
from torchonline.engines.compiled.cuda.plan import make_plan

needs_numba_cuda = pytest.mark.skipif(
    importlib.util.find_spec("numba_cuda") is None, reason="numba-cuda is not installed"
)
# Device functions are compiled once in a process, for the first card that they are told of.
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU is tested")


def test_it_follows_the_cpu_kernel_in_the_simulator():
    # NumPy's scalars, unlike compiled code, refuse to subtract truth values.
    names = [name for name in CASES if name != "every function"]
    script = Path(__file__).parents[1] / "cuda_simulated.py"
    run = subprocess.run(
        [sys.executable, "-W", "ignore:overflow:RuntimeWarning", script, *names],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        text=True,
    )
    assert run.stdout.splitlines() == names, run.stderr


@needs_numba_cuda
@without_a_gpu
@pytest.mark.parametrize("name", ["perceptron", "tiny spherical", "every function"])
def test_it_follows_the_cpu_kernel_with_the_types_that_numba_cuda_gives_it(name, monkeypatch):
    from cuda_stand_ins import emulate, pretend_h100

    pretend_h100(monkeypatch)
    monkeypatch.setattr(launch, "launch", emulate)
    assert_fused_follows_cpu(name, "cpu", replicas=3, examples=200)


def ptx_of(name, monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
    from cuda_stand_ins import pretend_h100, to_ptx

    from torchonline.engines.compiled.cuda.kernels import overlap_kernel

    for library in ("nvvm", "nvrtc"):
        try:
            load_nvidia_dynamic_lib(library)
        except DynamicLibNotFoundError:
            pytest.skip(f"the CUDA toolkit's {library} is not installed")
    pretend_h100(monkeypatch)
    kernel = overlap_kernel(make_plan(*checked(*modules(name), replicas=2)))
    arrays = torch.zeros(2, 2).double(), torch.zeros(2).double(), torch.zeros(2).long()
    return to_ptx(kernel, *arrays, 0, 1, 100, 0)


@needs_numba_cuda
@without_a_gpu
def test_the_perceptron_job_compiles_to_ptx_with_no_local_memory_or_float64_division(monkeypatch):
    ptx = ptx_of("perceptron", monkeypatch)
    assert ".target sm_90" in ptx and "fma.rn.f64" in ptx
    assert not re.findall(r"\.local|div\.\w+\.f64|\bcall\b", ptx)
    assert ptx.count("sqrt.rn.f64") <= 2  # one before the loop, and the length outside the basis


@needs_numba_cuda
@without_a_gpu
def test_a_problem_too_large_for_private_memory_compiles_to_ptx_without_it(monkeypatch):
    ptx = ptx_of("large", monkeypatch)
    assert ".target sm_90" in ptx and ".local" not in ptx


def test_a_sweep_over_eta_and_size_or_a_later_fit_needs_no_new_kernel():
    def plan(size, rule, *start):
        return make_plan(*checked(to.Student(size), to.Teacher(size), rule, *start))

    first = plan(100, to.PerceptronRule(0.2), 4)
    assert first == plan(3000, to.PerceptronRule(0.7), 9, 500, 200)
    assert first != plan(100, to.AdaTron(0.2), 4)


@needs_numba_cuda
def test_a_kernel_that_gives_other_answers_than_torch_is_refused(monkeypatch):
    monkeypatch.setattr(launch, "launch", lambda *arguments: None)
    with pytest.raises(CannotLower, match="does not give the answers"):
        FusedOverlap(*checked(*modules("perceptron"), replicas=2))


def test_only_an_explicit_choice_takes_the_fused_kernel(monkeypatch):
    monkeypatch.setattr(launch, "why_not_launchable", lambda: None)
    with pretended_gpu():
        rule, _ = checked(*modules("perceptron", "cuda"), replicas=2)
        for engine in selection.ENGINES:
            assert selection.choose(rule, engine, "auto").backend == "torch"
        assert selection.choose(rule, "auto", "compiled") is FusedOverlap
        with pytest.raises(ValueError, match="weights engine is not compiled for cuda"):
            selection.choose(rule, "weights", "compiled")


def test_without_numba_cuda_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pretended_gpu(), pytest.raises(ValueError, match=re.escape('pip install ".[cuda]"')):
        to.Trainer(*modules("perceptron", "cuda"), backend="compiled")
