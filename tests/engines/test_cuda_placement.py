"""The torch back end and the whole path of a CUDA fit, without a GPU."""

import inspect
import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from cuda_cases import BUILT_IN_RULES, checked, fit, modules, with_built_in_rule
from cuda_pretence import GPU, pretended_gpu, record
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import torchonline as to
from torchonline.engines.eager import graphs, overlap
from torchonline.engines.eager.overlap import TorchOverlap
from torchonline.engines.eager.weights import TorchWeights

both_engines = pytest.mark.parametrize("kind", [TorchOverlap, TorchWeights])
CPU, LAZY = torch.device("cpu"), torch.device("lazy")


@dataclass(frozen=True)
class Written(to.Rule):
    function: object

    def modulation(self, s):
        return self.function(s)


def masked(s):
    f, is_wrong = torch.zeros_like(s.field), s.target * s.field <= 0
    f[is_wrong] = s.target[is_wrong]
    return f


def graphed(kind, arguments):
    engine = kind(*arguments)
    engine._graph = graphs.GraphedSteps()
    return engine


def test_every_built_in_rule_is_listed():
    classes = {name: value for name in to.__all__ if inspect.isclass(value := getattr(to, name))}
    rules = {name for name, value in classes.items() if issubclass(value, to.Rule)}
    assert rules - {"Rule", "EpisodeRule"} == set(BUILT_IN_RULES)


def traffic_of_a_fake_step(engine):
    """Mixed devices raise. Fake tensors on "lazy" stand in for CUDA's on a CPU build."""
    feed = {name: part[0] for name, part in engine._draw_block(0).items()}

    def moved(value):
        return tree_map_only(
            torch.Tensor,
            lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=LAZY),
            value,
        )

    def on_device(turn):
        student, task = turn.lesson.student, turn.lesson.task
        student = replace(student, readout=moved(student.readout))
        teacher = replace(task.teacher, readout=moved(task.teacher.readout))
        task = replace(task, teacher_weights=moved(task.teacher_weights), teacher=teacher)
        return turn._replace(lesson=replace(turn.lesson, student=student, task=task))

    with FakeTensorMode(allow_non_fake_inputs=True):
        model = engine.model
        learners = [replace(x, turns=tuple(map(on_device, x.turns))) for x in model.learners]
        factor = moved(model.teacher_factor)
        engine.model = replace(model, learners=tuple(learners), teacher_factor=factor)
        vars(engine.model)["span"] = model.span
        vars(engine).update({k: moved(v) for k, v in vars(engine).items() if torch.is_tensor(v)})
        feed = moved(feed)
        with graphs.HostTraffic(LAZY) as traffic:
            engine._step(feed)
    return traffic.found


@both_engines
@pytest.mark.parametrize("name", BUILT_IN_RULES)
def test_a_step_stays_on_the_device_and_never_waits_for_it(kind, name):
    assert traffic_of_a_fake_step(kind(*checked(*with_built_in_rule(name), replicas=3))) == []


@both_engines
@pytest.mark.parametrize("name", ["drifting group", "coupled episodes"])
def test_so_does_the_step_of_a_model_with_more_rows(kind, name):
    assert traffic_of_a_fake_step(kind(*checked(*modules(name), replicas=3))) == []


def test_fake_tensors_do_notice_a_constant_on_the_host():
    def engine(function):
        return TorchOverlap(*checked(*modules("perceptron")[:2], Written(function), replicas=3))

    constant = torch.ones(1)
    assert traffic_of_a_fake_step(engine(lambda s: s.target * constant.to(s.field))) == ["_to_copy"]
    with pytest.raises(RuntimeError, match="device"):
        traffic_of_a_fake_step(engine(lambda s: s.target * constant))


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x[[1, 0]],
        lambda x: x * x.new_tensor([1.0, 2.0]),
    ],
)
def test_what_no_graph_can_hold_is_noticed(work):
    x = torch.ones(2)
    with graphs.HostTraffic(CPU) as traffic:
        work(x)
    assert traffic.found


@both_engines
@pytest.mark.parametrize(
    "name",
    ["random order", "stateful committee", "two layers", "drifting group", "coupled episodes"],
)
def test_replayed_steps_are_the_plain_ones_through_pauses_and_a_restore(kind, name, monkeypatch):
    replays = []

    def capture(work, device):
        replay = record(work, device)
        return lambda: replays.append(replay())

    monkeypatch.setattr(graphs, "capture", capture)
    arguments = checked(*modules(name), replicas=3, example=7)
    plain, engine = kind(*arguments), graphed(kind, arguments)
    plain._block_length = engine._block_length = 48
    stops = [7, 12, 46, 47, 110]
    np.testing.assert_array_equal(engine.advance(stops).gram, plain.advance(stops).gram)
    assert len(replays) == 4  # examples 23 to 39, and all of the second block
    engine.restore(engine.example, engine.snapshot())
    engine.train(160)
    plain.train(160)
    assert len(replays) == 6
    torch.testing.assert_close(engine.snapshot(), plain.snapshot(), rtol=0, atol=0)


def refuse(work, device):
    work()
    raise RuntimeError("refused")


@pytest.mark.parametrize(
    ("function", "capture", "cause"),
    [(masked, record, "index"), (lambda s: s.target, refuse, "refused")],
)
def test_a_step_that_cannot_be_captured_warns_once_and_trains_alike(
    function, capture, cause, monkeypatch
):
    monkeypatch.setattr(graphs, "capture", capture)
    arguments = checked(*modules("perceptron")[:2], Written(function), replicas=3)
    plain, engine = TorchOverlap(*arguments), graphed(TorchOverlap, arguments)
    with pytest.warns(UserWarning, match=cause) as warnings:
        engine.advance([32, 70])
    plain.advance([70])
    assert len(warnings) == 1
    assert torch.equal(engine.snapshot().rows, plain.snapshot().rows)


@pytest.mark.parametrize(
    "slip",
    [
        lambda x: x.numpy(),
        lambda x: x + torch.ones(2),
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_the_pretended_gpu_refuses_what_a_real_one_does(slip):
    with pretended_gpu(), pytest.raises((RuntimeError, TypeError), match="device"):
        slip(torch.ones(2, device="cuda"))


@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_a_fit_on_a_pretended_gpu_gives_the_numbers_of_the_cpu(engine, monkeypatch):
    """With numeric theory, eps_test, a watched teacher, the write-back and a second fit."""
    monkeypatch.setattr(overlap, "_chi_square_on_cpu", overlap._chi_square)  # as on a device
    # A block's length decides which numbers an example gets.
    monkeypatch.setattr("torchonline.engines.eager.engine._LONGEST_BLOCK", 32)

    def run(device):
        student, teachers, rule = with_built_in_rule("GradientRule", device)
        trainer = to.Trainer(
            student, teachers, rule, replicas=3, seed=1, engine=engine,
            backend="torch", test_size=20, watch={"truth": teachers.truth},
        )  # fmt: skip
        trainer.fit(0.6, times=2)
        result = trainer.fit(0.7, times=2, rule=Written(lambda s: 0.1 * s.slope * s.target))
        assert student.weight.device == device and result.theory_note is None
        return result, student.weight.detach().cpu()

    expected, weight = run(CPU)
    with pretended_gpu():
        got, got_weight = run(GPU)
    xr.testing.assert_equal(got.simulation, expected.simulation)
    xr.testing.assert_equal(got.theory, expected.theory)
    assert torch.equal(got_weight, weight)


@pytest.mark.parametrize(
    ("name", "theory"),
    [("stateful committee", "auto"), ("tied coupled units", None), ("head and loss", None)],
)
def test_a_run_resumes_on_a_pretended_gpu(name, theory, tmp_path, without_pictures):
    with pretended_gpu():
        whole = fit(name, GPU, 1.5, theory=theory)
        for t_max in (0.7, 1.5):
            resumed = fit(name, GPU, t_max, theory=theory, log_dir=tmp_path, resume=True)
    xr.testing.assert_equal(resumed.simulation.isel(t=-1), whole.simulation.isel(t=-1))


def test_a_rule_can_write_into_a_tensor_that_it_made_without_naming_a_device():
    def accumulate(s):
        f = torch.zeros(s.field.shape, dtype=s.field.dtype)
        f.add_(s.target)
        return f * s.field.abs()

    with pretended_gpu():
        model, _ = checked(*modules("perceptron", GPU)[:2], Written(accumulate), replicas=1)
        assert model.lessons[0].needs_matching
        assert torch.equal(model.sample_update.change.abs(), model.sample.field.abs())


def test_the_benchmark_says_in_one_line_that_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    script = Path(__file__).parents[2] / "experiments" / "benchmarks" / "gpu_speed.py"
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out == "No CUDA device: the GPU benchmark did not run.\n"


@pytest.mark.parametrize("size", [49, 98])
def test_a_gpus_division_misses_no_batch_and_no_time(size):
    """On a GPU, size / size is less than 1 for these sizes."""

    def moves(rule, **options):
        student, teacher = (kind(size, device=GPU) for kind in (to.Student, to.Teacher))
        trainer = to.Trainer(student, teacher, rule, seed=1, theory=None, **options)
        Q = trainer.fit(2 + 1 / size, times=[0, 1, 1 + 1 / size, 2, 2 + 1 / size]).simulation.Q
        return (abs(Q.diff("t")[0]) > 1e-12).values.tolist()

    with pretended_gpu():
        assert float((torch.tensor([size], dtype=torch.float64, device=GPU) / size).cpu()) < 1
        assert moves(to.Hebbian(1.0), batch_size=size) == [True, False, True, False]
        at_whole_times = Written(lambda s: s.target * ((s.t == 1) | (s.t == 2)))
        assert moves(at_whole_times) == [False, True, False, True]
