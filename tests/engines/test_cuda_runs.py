"""What a user meets around a fit on a pretended GPU: memory, files, sweeps and schedules."""

import gc
import threading
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from cuda_cases import checked, fit, modules
from cuda_pretence import GPU, _on_gpu, _Placement, _tensors, pretended_gpu

import torchonline as to
from torchonline._support.torch_internals import DispatchMode
from torchonline.engines.eager import graphs
from torchonline.engines.eager.overlap import TorchOverlap
from torchonline.engines.eager.weights import TorchWeights
from torchonline.rules.knots import Knots
from torchonline.sweeps import dispatch
from torchonline.training.trainer import last_run

PLAIN = {"backend": "torch", "theory": None}


@pytest.fixture(autouse=True)
def growing_chunks(monkeypatch):
    """Whether a chunk of work fills a graph must not depend on the machine's load."""
    monkeypatch.setattr("torchonline.training.run._SECONDS_FOR_CHUNK", 1e6)


def trainer_on(device, rule=None, **options):
    student, teacher = to.Student(40, device=device), to.Teacher(40, device=device)
    return to.Trainer(student, teacher, rule or to.Hebbian(1.0), seed=1, **PLAIN | options)


@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_a_finished_engine_is_freed_without_the_garbage_collector(engine):
    gc.disable()
    try:
        with pretended_gpu():
            trainer = trainer_on(GPU, engine=engine)
            trainer.fit(1, times=2)
            first = weakref.ref(last_run(trainer).engine)
            assert first()._graph._replay is not None
            trainer.fit(2, times=2)
            second = weakref.ref(last_run(trainer).engine)
            assert first() is None
            del trainer
            assert second() is None
    finally:
        gc.enable()


class PeakMemory(DispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.alive.update(tensor.untyped_storage() for tensor in _tensors(result))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.mark.parametrize("kind", [TorchOverlap, TorchWeights])
@pytest.mark.parametrize("name", ["perceptron", "random order", "dnp", "drifting group"])
def test_the_memory_estimate_covers_the_blocks_of_random_numbers(kind, name):
    model, start = checked(*modules(name), replicas=8)
    with PeakMemory() as memory:
        engine = kind(model, start)
        engine.train(1)
        engine.example = engine._block_length
        engine.train(engine.example + 1)
    assert memory.peak < kind.bytes_needed(model, 8) < 3 * memory.peak


def test_a_run_that_does_not_fit_the_card_is_refused_with_its_need(monkeypatch):
    with pretended_gpu(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (2**27, 2**33))
        trainer_on(GPU, replicas=16)
        with pytest.raises(MemoryError, match=r"about 0\.[2-4] GiB of memory on cuda:0, and 0\.1"):
            trainer_on(GPU, replicas=4096)


def test_a_found_schedule_keeps_its_graph_and_other_host_tensors_warn(monkeypatch):
    captures, table = [], torch.ones(1, dtype=torch.float64)
    knots = Knots(2.0, (1.0, 0.5, 0.2))
    with pretended_gpu(), monkeypatch.context() as patch:
        record = graphs.capture
        patch.setattr(graphs, "capture", lambda *given: captures.append(1) or record(*given))
        rules = [to.Scheduled(to.Hebbian(1.0), x) for x in (knots, lambda t: knots(t) * table)]
        torch.manual_seed(0)
        graphed = trainer_on(GPU, rules[0]).fit(1, times=2)
        assert len(captures) == 1
        torch.manual_seed(0)
        with pytest.warns(UserWarning, match="copies from the host"):
            plain = trainer_on(GPU, rules[1]).fit(1, times=2)
        assert len(captures) == 1
    assert graphed.simulation.equals(plain.simulation)


def test_random_starts_and_later_fits_take_no_batched_qr_on_the_device():
    def first_points(device):
        torch.manual_seed(0)
        trainer = trainer_on(device, to.Hebbian(0.0), replicas=5, starts="random")
        trainer.fit(0.1, times=2)
        trainer.fit(0.2, times=2, teacher=to.Teacher(40, device=device))
        return trainer.result.simulation.R.values

    with pretended_gpu():
        got = first_points(GPU)
    np.testing.assert_allclose(got, first_points("cpu"), atol=1e-12)


@pytest.mark.parametrize("first", ["cpu", "cuda"])
def test_a_checkpoint_is_on_the_host_and_resumes_on_its_kind_of_device(
    first, tmp_path, monkeypatch, without_pictures
):
    saved, save = [], torch.save
    monkeypatch.setattr(torch, "save", lambda *given: saved.append(given[0]) or save(*given))
    other, options = {"cpu": "cuda", "cuda": "cpu"}[first], PLAIN | {"log_dir": tmp_path}
    with pretended_gpu() if first == "cuda" else nullcontext():
        fit("stateful committee", first, 0.1, **options)
    assert saved and not any(map(_on_gpu, _tensors(saved)))
    cause = f"device was '{first}' and is now '{other}', which draws other examples"
    with pretended_gpu(), pytest.raises(ValueError, match=cause):
        fit("stateful committee", other, 0.2, resume=True, **options)


def test_clusters_on_a_gpu_take_a_generator_of_the_host():
    means = torch.randn(2, 5)
    expected = to.Clusters(means, [1, -1]).sample(7, torch.Generator().manual_seed(1))
    with pretended_gpu():
        got = to.Clusters(means.to(GPU), [1, -1]).sample(7, torch.Generator().manual_seed(1))
        assert all(x.device == GPU and x.cpu().equal(y) for x, y in zip(got, expected, strict=True))


def test_a_sweep_builds_and_starts_nothing_while_a_point_is_on_a_gpu(monkeypatch):
    events, second_build = [], threading.Event()

    class Waiting(to.Callback):
        def on_point(self, event):
            second_build.wait(0.1)
            events.append("point")

    def run_point(job):
        with _Placement():  # each thread has its own modes
            return job.run()

    def build(eta):
        if events:
            second_build.set()
        events.append("build")
        return trainer_on(GPU, to.Hebbian(eta), callbacks=[Waiting()])

    monkeypatch.setattr(dispatch, "run_point", run_point)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with pretended_gpu():
            to.sweep(build, {"eta": [1.0, 2.0]}, t_max=0.1, times=2)
    finally:
        torch.set_num_threads(threads)
    assert events == ["build", "point", "point"] * 2
