"""Every engine on a GPU. `make cuda-check` runs the fused kernel's tests without one."""

import numpy as np
import pytest
import scipy.stats
import torch
import xarray as xr
from cuda_cases import (
    BUILT_IN_RULES,
    CASES,
    arranged,
    assert_fused_follows_cpu,
    checked,
    fit,
    modules,
    with_built_in_rule,
)

import torchonline as to
from torchonline import cli
from torchonline.engines.compiled.cuda import FusedOverlap
from torchonline.engines.eager.overlap import TorchOverlap
from torchonline.engines.eager.weights import TorchWeights

TORCH_ENGINES = [TorchOverlap, TorchWeights]
every_engine = pytest.mark.parametrize("kind", [*TORCH_ENGINES, FusedOverlap])
MANY = 8192


def choice(kind):
    return {"engine": kind.name, "backend": kind.backend, "theory": None}


@every_engine
@pytest.mark.parametrize("units", [1, 3])
def test_the_mean_error_is_the_exact_one_at_finite_size(kind, units):
    size, eta = 16, 0.15
    student = to.Student(size, units, activation="linear", device="cuda")
    teacher = to.Teacher(size, units, activation="linear", device="cuda")
    trainer = to.Trainer(student, teacher, to.DNP(eta, 0.01), replicas=MANY, seed=0, **choice(kind))
    errors = trainer.fit(6, times=4).simulation.eps_g
    settings = {"eta": eta, "units": units, "perturbation_var": 0.01}
    settings["initial_error"] = float(errors.isel(t=0, replica=0))
    later = errors.isel(t=slice(1, None))
    exact = to.theory.hara.finite_size_error(later.t.values, in_features=size, **settings)
    mean, error = (
        later.mean("replica", skipna=False).values,
        later.std("replica").values / MANY**0.5,
    )
    assert (np.abs(mean - exact) < 4 * error).all()
    # The test is sharp enough to tell this size from an infinite one.
    assert (np.abs(to.theory.hara.error(later.t.values, **settings) - exact) > 4 * error).any()


@every_engine
@pytest.mark.parametrize("case", ["random order", "two layers"])
def test_the_error_is_distributed_as_on_the_cpu(kind, case):
    ours = fit(case, "cuda", 2, replicas=MANY, **choice(kind))
    theirs = fit(case, "cpu", 2, replicas=MANY, seed=2, theory=None)
    for name in ("eps_g", "Q"):
        samples = (result.simulation[name].isel(t=-1) for result in (ours, theirs))
        assert scipy.stats.ks_2samp(*samples).pvalue > 1e-4


@pytest.mark.parametrize("name", CASES)
def test_the_fused_kernel_follows_the_cpu_kernel(name):
    assert_fused_follows_cpu(name, "cuda", replicas=67, examples=40)


@pytest.mark.parametrize("kind", TORCH_ENGINES)
@pytest.mark.parametrize("name", [*BUILT_IN_RULES, "stateful committee", "head and loss"])
def test_a_graph_gives_what_plain_steps_give(kind, name):
    build = with_built_in_rule if name in BUILT_IN_RULES else modules
    arguments = checked(*build(name, "cuda"), replicas=5)
    plain, graphed = kind(*arguments), kind(*arguments)
    plain._graph = None
    for engine in (plain, graphed):
        engine.advance([3, 50, 1100])
    assert graphed._graph._replay is not None
    torch.testing.assert_close(graphed.snapshot(), plain.snapshot(), rtol=1e-9, atol=1e-12)


@pytest.mark.hardware
@every_engine
@pytest.mark.parametrize("name", ["perceptron", "random order", "stateful committee"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_training_never_waits_for_the_gpu(kind, name):
    engine = kind(*checked(*modules(name, "cuda"), replicas=5))
    engine.train(40)  # capturing and compiling do wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine._queue(1100)
        with pytest.raises(RuntimeError, match="synchroniz"):
            engine.snapshot().rows.cpu()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_engine
def test_the_sampled_times_do_not_change_a_run(kind):
    few, many = (fit("dnp", "cuda", 0.2, n, replicas=33, **choice(kind)) for n in (2, 8))
    xr.testing.assert_equal(few.simulation.isel(t=-1), many.simulation.isel(t=-1))


@pytest.mark.hardware
@every_engine
def test_neither_tf32_nor_the_stream_nor_the_sampled_times_change_counted_errors(kind):
    def run(times):
        result = fit("dnp", "cuda", 0.2, times, replicas=33, test_size=50, **choice(kind))
        return result.simulation.isel(t=-1)

    expected, precision = run(2), torch.get_float32_matmul_precision()
    xr.testing.assert_equal(run(8), expected)
    torch.set_float32_matmul_precision("high")
    try:
        xr.testing.assert_equal(run(2), expected)
    finally:
        torch.set_float32_matmul_precision(precision)
    with torch.cuda.stream(torch.cuda.Stream()):
        xr.testing.assert_equal(run(2), expected)


@every_engine
def test_a_resumed_run_ends_as_an_unbroken_one(kind, tmp_path):
    whole = fit("stateful committee", "cuda", 5, **choice(kind))
    for t_max in (2.3, 5):
        resumed = fit(
            "stateful committee", "cuda", t_max, log_dir=tmp_path, resume=True, **choice(kind)
        )
    assert 2.3 in resumed.simulation.t
    xr.testing.assert_equal(resumed.simulation.isel(t=-1), whole.simulation.isel(t=-1))


@every_engine
def test_the_student_is_written_back_and_a_later_fit_goes_on_from_it(kind):
    """On the last card, which is not the current one where there are several."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    student, teachers, rule = modules("random order", device)
    trainer = to.Trainer(student, teachers, rule, replicas=4, **choice(kind))
    for t_max in (1, 2):
        last = trainer.fit(t_max, times=2).simulation.isel(t=-1, replica=0)
        weight = student.weight.detach()
        assert weight.device == device
        assert float(weight.square().sum()) == pytest.approx(float(last.Q), abs=1e-5)
        assert float((weight * teachers.truth.weight).sum()) == pytest.approx(
            float(last.R), abs=1e-5
        )


@pytest.mark.parametrize("name", ["covariance", "clusters"])
def test_auto_takes_the_fused_kernel_and_gives_the_numbers_of_the_cpu(name):
    """With one unit the CPU has no blocks, so each replica sees the same examples on both."""

    def run(device):
        student, teacher, rule = modules(name, device)
        options = {"replicas": 70, "seed": 1, "starts": "random"} | arranged(student)
        trainer = to.Trainer(student, teacher, rule, theory=None, **options)
        trainer.fit(1, times=2)
        return trainer.fit(2, times=2)

    ours, theirs = run("cuda"), run("cpu")
    assert (ours.engine, ours.backend) == ("overlap", "compiled")
    np.testing.assert_allclose(ours.simulation.eps_g, theirs.simulation.eps_g, rtol=1e-4)


def test_auto_says_once_that_few_replicas_are_faster_on_the_cpu():
    def fit_twice(**options):
        trainer = to.Trainer(*modules("perceptron", "cuda"), theory=None, **options)
        assert [trainer.fit(t, times=2).backend for t in (0.01, 0.02)] == ["compiled"] * 2

    with pytest.warns(UserWarning, match="faster on the CPU: with fewer than 64 replicas") as said:
        fit_twice(replicas=16)
        fit_twice(replicas=16, backend="compiled")
        fit_twice(replicas=64)
    assert len(said) == 1


def test_the_theory_is_that_of_the_cpu():
    def solved(device):
        student, teachers, _ = modules("perceptron", device)
        return to.theory.solve(student, teachers, to.AdaTron(0.5), [0, 1], method="numeric").eps_g

    np.testing.assert_allclose(solved("cuda"), solved("cpu"), atol=1e-7)


@pytest.mark.hardware
def test_a_sweep_on_threads_gives_the_numbers_of_single_fits():
    def build(eta):
        student, teacher = (kind(200, device="cuda") for kind in (to.Student, to.Teacher))
        return to.Trainer(student, teacher, to.Hebbian(eta), replicas=4, **choice(TorchOverlap))

    etas = [0.2, 0.4, 0.6, 0.8]
    result = to.sweep(build, {"eta": etas}, t_max=5, times=3)
    for eta in etas:
        torch.manual_seed(0)
        alone = build(eta).fit(5, times=3).simulation.eps_g
        np.testing.assert_array_equal(result.simulation.eps_g.sel(eta=eta), alone)


@pytest.mark.hardware
def test_the_demo_agrees_with_its_theory(tmp_path):
    assert cli.main(["demo", "--device", "cuda", "--log-dir", str(tmp_path)]) == 0
    results = [to.load(path) for path in tmp_path.glob("*/result.nc")]
    assert len(results) == 4
    for result in results:
        assert result.settings[-1]["device"] == "cuda"
        mean = result.simulation.eps_g.mean("replica", skipna=False)
        np.testing.assert_allclose(mean, result.theory.eps_g, rtol=0.1)
