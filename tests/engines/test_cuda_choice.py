"""Which engine a GPU gets, and how `make gpu-check` fails. `tests/gpu` runs the fused kernel."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda_cases import checked, modules
from cuda_pretence import pretended_device
from gpu import report

import torchonline as to
from torchonline.compiler import cuda
from torchonline.engines import selection
from torchonline.engines.compiled.cuda import FusedOverlap
from torchonline.engines.compiled.spec import make_spec

ROOT = Path(__file__).parents[2]
INSTALL = re.escape('pip install ".[cuda]"')


@pytest.fixture
def without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)


def test_a_sweep_over_eta_and_size_needs_no_new_kernel():
    def spec(size, rule):
        return make_spec(checked(to.Student(size), to.Teacher(size), rule, 1)[0], reduced=True)

    first = spec(100, to.PerceptronRule(0.2))
    assert first == spec(3000, to.PerceptronRule(0.7))
    assert first != spec(100, to.AdaTron(0.2))


def test_auto_chooses_the_fused_kernel_wherever_overlaps_will_do(monkeypatch):
    monkeypatch.setattr(cuda, "why_not_installed", lambda: None)
    with pretended_device():
        model, _ = checked(*modules("perceptron", "cuda"), replicas=2)
        assert selection.choose(model, "auto", "auto") is FusedOverlap
        assert selection.choose(model, "weights", "auto").backend == "torch"
        with pytest.raises(ValueError, match="weights engine is not compiled for cuda"):
            selection.choose(model, "weights", "compiled")


def test_without_the_extra_one_warning_or_the_error_gives_the_command(without_the_extra):
    with pretended_device():
        with pytest.raises(ValueError, match=INSTALL):
            to.Trainer(*modules("perceptron", "cuda"), backend="compiled")
        trainer = to.Trainer(*modules("perceptron", "cuda"), theory=None)
        with pytest.warns(UserWarning, match=f"{INSTALL}.*Pass.*faster on the CPU") as said:
            assert [trainer.fit(t, times=2).backend for t in (0.001, 0.002)] == ["torch"] * 2
    assert len(said) == 1


@pytest.mark.filterwarnings("error")
def test_the_cpu_is_advised_only_for_few_weights_that_it_would_compile():
    def fit(size, inputs):
        student, teacher = (kind(size, device="cuda") for kind in (to.Student, to.Teacher))
        to.Trainer(student, teacher, to.Hebbian(1.0), inputs=inputs, theory=None).fit(0, times=1)

    with pretended_device():
        with pytest.warns(UserWarning, match="fewer than 10,000 weights"):
            fit(500, "binary")
        fit(10_000, "binary")
        fit(
            500,
            lambda count, generator: torch.randn(count, 500, generator=generator, device="cuda"),
        )


def test_the_pytest_step_of_gpu_check_fails_without_a_device():
    step = re.search(r"^gpu-check:.*\n\t\S+/python (.*)", (ROOT / "Makefile").read_text(), re.M)[1]
    done = subprocess.run(
        [sys.executable, *step.split()], cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True, text=True, timeout=120,
    )  # fmt: skip
    last = dict(line.split(":", 1) for line in done.stdout.splitlines()[-6:])
    assert done.returncode == 1 and "FAILED before the first: CUDA is not" in last["tests"]
    assert list(last) == ["card", "driver", "system", "versions", "tests", "speeds"]


@pytest.mark.parametrize(
    ("build", "driver", "has_device", "cause"),
    [
        (None, "570.86.10", False, "install a CUDA build"),
        ("13.0", "570.86.10", False, r"driver 570\.86\.10 is older than 580"),
        ("12.6", "570.86.10", False, "finds no GPU"),
        ("13.0", None, False, "no driver of version 580"),
        ("13.0", "580.65.06", True, INSTALL),
    ],
)
def test_gpu_check_names_the_cause(
    build, driver, has_device, cause, without_the_extra, monkeypatch
):
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_device)
    monkeypatch.setattr(report, "from_nvidia_smi", lambda field: driver)
    assert re.search(cause, report.why_not_ready())
