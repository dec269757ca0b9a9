import errno
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import resumable_script
import torch
from problems import (
    Formula,
    RunningBaseline,
    StopAt,
    every_pair,
    linear,
    read_scalars,
    snapshot,
)

import torchonline as to


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    """Drawing would take most of these tests' time."""
    from matplotlib.figure import Figure

    monkeypatch.setattr("torchonline.training.run_log.overview", lambda *_: Figure((1, 1)))


def trainer_in(folder, rule=to.GradientRule(0.5), build_seed=0, problem=linear, **options):  # noqa: B008
    torch.manual_seed(build_seed)
    return to.Trainer(
        *problem(), rule, **{"replicas": 4, "log_dir": folder, "resume": True} | options
    )


def assert_same_run(result, unbroken):
    assert result.simulation.identical(unbroken.simulation)
    assert result.theory is unbroken.theory is None or result.theory.identical(unbroken.theory)
    steps, values = read_scalars(result.log_dir / "simulation")["Q"].T
    assert np.array_equal(steps, (1000 * result.simulation.t.values).round())
    assert np.allclose(values, result.simulation.Q.mean("replica"))


def resume_after_a_stop(folder, rule, **options):
    unbroken = trainer_in(folder / "whole", rule, **options)
    expected = unbroken.fit(3, times=7)
    trainer_in(folder / "run", rule, callbacks=[StopAt(1.5)], **options).fit(3, times=7)
    resumed = trainer_in(folder / "run", rule, **options)
    assert_same_run(resumed.fit(3, times=7), expected)
    assert torch.equal(resumed.student.weight, unbroken.student.weight)
    assert resumed.student.examples_seen == 300


@every_pair
@pytest.mark.parametrize("rule", [to.DNP(0.05, 0.01), RunningBaseline(0.05)])
def test_a_resumed_fit_equals_the_unbroken_one(rule, engine, backend, tmp_path):
    resume_after_a_stop(tmp_path, rule, engine=engine, backend=backend, test_size=10)


def test_an_optimisers_state_is_resumed_too(tmp_path):
    resume_after_a_stop(tmp_path, to.TorchOptimizer(torch.optim.Adam, lr=0.01), inputs="binary")


@contextmanager
def launch(folder, end=3000):
    script = [sys.executable, resumable_script.__file__, str(folder), str(end)]
    with subprocess.Popen(
        script, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(process, t):
    assert any(float(line) >= t for line in process.stdout), process.stderr.read()


def test_kill_9_at_random_moments(tmp_path):
    expected, student = resumable_script.run(tmp_path / "whole")
    chance = random.Random(0)
    for earliest in (0, 500, 1000, 1800):
        with launch(tmp_path / "run") as process:
            wait_until(process, earliest + chance.uniform(0, 450))
            time.sleep(chance.uniform(0, 0.01))
            process.kill()
    saved = torch.load(tmp_path / "run" / "checkpoint-2.pt", weights_only=True)
    assert saved["format_version"] == 1 and saved["t"] > 1000
    result, resumed_student = resumable_script.run(tmp_path / "run")
    assert_same_run(result, expected)
    assert torch.equal(student.weight, resumed_student.weight)
    assert not list((tmp_path / "run").glob(".*.partial"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_long_run_with_a_checkpoint(number, tmp_path):
    with launch(tmp_path, end=1e9) as process:  # its points are hours apart
        wait_until(process, 1000)
        while not (tmp_path / "checkpoint-2.pt").exists():
            time.sleep(0.01)
        time.sleep(0.3)
        with pytest.raises(BlockingIOError, match="Another process is training in"):
            resumable_script.run(tmp_path, end=1e9)
        process.send_signal(number)
        assert process.wait(timeout=60) == -number
    assert torch.load(tmp_path / "checkpoint-2.pt", weights_only=True)["written_back"] is not None
    assert to.load(tmp_path).simulation.t.size == 41


def test_a_finished_run_is_returned_and_can_be_extended(tmp_path):
    expected = trainer_in(tmp_path / "whole").fit(4, times=5)
    first = trainer_in(tmp_path / "run").fit(2, times=3)
    assert_same_run(trainer_in(tmp_path / "run").fit(2, times=3), first)
    assert_same_run(trainer_in(tmp_path / "run").fit(4, times=5), expected)


def test_a_run_that_a_callback_ended_stays_ended(tmp_path):
    first, again = (trainer_in(tmp_path, callbacks=[StopAt(1)]).fit(3, times=4) for _ in range(2))
    assert_same_run(again, first)


def test_a_drawn_seed_and_the_trained_student_are_accepted(tmp_path):
    expected = trainer_in(tmp_path / "whole").fit(2, times=3)
    stopped = trainer_in(tmp_path / "run", callbacks=[StopAt(1)])
    stopped.fit(2, times=3)
    again = to.Trainer(
        stopped.student,
        stopped.teacher,
        stopped.rule,
        replicas=4,
        log_dir=tmp_path / "run",
        resume=True,
    )
    assert_same_run(again.fit(2, times=3), expected)


def other_student():
    student, teacher = linear()
    return student.initialize(teacher, R_J=0.5), teacher


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        (
            {"rule": to.GradientRule(0.6)},
            {},
            r"rule was 'GradientRule\(eta=0.5\)' and is now.*0\.6",
        ),
        ({"replicas": 5}, {}, "replicas was 4 and is now 5"),
        ({"seed": 3}, {}, "seed was"),
        ({"backend": "torch"}, {}, "backend was 'compiled'"),
        ({"build_seed": 1}, {}, "weights differ"),
        ({"problem": other_student}, {}, "student's weights differ"),
        ({"problem": lambda: linear(90)}, {}, "differ|in_features"),
        ({}, {"t_max": 1}, "t_max was 2"),
        ({}, {"times": [0, 0.5, 2]}, "times differ"),
    ],
)
def test_other_settings_are_refused(options, call, message, tmp_path):
    trainer_in(tmp_path).fit(2, times=3)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=f"Cannot resume.*other settings.*(?:{message})"):
        trainer_in(tmp_path, **options).fit(**{"t_max": 2, "times": 3} | call)
    assert snapshot(tmp_path) == before


def test_an_edited_rule_is_refused(tmp_path):
    trainer_in(tmp_path, Formula(lambda s: 0.5 * s.target), theory=None).fit(1)
    with pytest.raises(ValueError, match="the rule's answers differ"):
        trainer_in(tmp_path, Formula(lambda s: 0.4 * s.target), theory=None).fit(1)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    students = bytes(torch.load(path)["students"].untyped_storage())
    content[content.index(students) + 20] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (flip_a_bit, "damaged.*checksum"),
        (lambda path: torch.save({"format_version": 2}, path), "format version 2, which is newer"),
        (lambda path: torch.save({"format_version": Path()}, path), "more than tensors"),
        (Path.unlink, "no checkpoint"),
    ],
)
def test_a_bad_checkpoint_is_refused(damage, message, tmp_path):
    trainer_in(tmp_path).fit(1)
    damage(tmp_path / "checkpoint.pt")
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=message):
        trainer_in(tmp_path).fit(1)
    assert snapshot(tmp_path) == before


def test_a_refusal_at_a_later_fit_leaves_the_folder_too(tmp_path):
    trainer = trainer_in(tmp_path)
    trainer.fit(1), trainer.fit(2)
    before, again = snapshot(tmp_path), trainer_in(tmp_path)
    assert again.fit(1).simulation.t[-1] == 1
    with pytest.raises(ValueError, match="rule was"):
        again.fit(2, rule=to.GradientRule(0.1))
    assert snapshot(tmp_path) == before


def test_two_trainers_never_mix_their_runs(tmp_path):
    started = []

    class StartsAnother(to.Callback):
        def on_start(self, event):
            started.append(trainer_in(tmp_path / "run", resume=False).fit(1).log_dir.name)

    first = trainer_in(tmp_path / "run", resume=False, callbacks=[StartsAnother()])
    first.fit(1)
    assert started == ["run-2"]
    trainer_in(tmp_path / "run").fit(2)
    with pytest.raises(RuntimeError, match="Another trainer has resumed"):
        first.fit(3)


def test_a_full_disk_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    class FillsTheDisk(to.Callback):
        def on_point(self, event):
            if event.t == 2:
                patch.setattr("os.fsync", no_space)

    expected = trainer_in(tmp_path / "whole").fit(3, times=4)
    monkeypatch.setattr("torchonline.training.loop.CHECKPOINT_SECONDS", 0)
    trainer = trainer_in(tmp_path / "run", callbacks=[FillsTheDisk()])
    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"checkpoint\.pt: No space left"),
    ):
        trainer.fit(3, times=4)
    assert trainer.result.simulation.t[-1] == 2
    assert 1 <= torch.load(tmp_path / "run" / "checkpoint.pt")["t"] < 2
    assert_same_run(trainer_in(tmp_path / "run").fit(3, times=4), expected)
