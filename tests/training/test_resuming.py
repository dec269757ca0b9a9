import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import resumable_script
import torch
from problems import (
    Formula,
    RunningBaseline,
    Signalling,
    StopAt,
    every_pair,
    forked,
    linear,
    read_scalars,
    snapshot,
)

import torchonline as to

pytestmark = pytest.mark.usefixtures("without_pictures")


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
def launched(folder, end):
    """Yields the script's process, and its lines of output."""
    script = [sys.executable, resumable_script.__file__, str(folder), str(end)]
    with subprocess.Popen(script, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout
        finally:
            process.kill()


def wait_until(lines, t):
    assert any(float(line) >= t for line in lines)


def test_kill_9_at_random_moments(tmp_path):
    expected, student = resumable_script.run(tmp_path / "whole")
    chance = random.Random(0)
    fork = partial(forked, resumable_script.main)
    for earliest, start in ((0, fork), (500, launched), (1000, fork), (1800, fork)):
        with start(tmp_path / "run", 3000) as (_, lines):
            wait_until(lines, earliest + chance.uniform(0, 450))
            time.sleep(chance.uniform(0, 0.01))
    saved = torch.load(tmp_path / "run" / "checkpoint-2.pt", weights_only=True)
    assert saved["format_version"] == 3 and saved["t"] > 1000
    result, resumed_student = resumable_script.run(tmp_path / "run")
    assert_same_run(result, expected)
    assert torch.equal(student.weight, resumed_student.weight)
    assert not list((tmp_path / "run").glob(".*.partial"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_long_run_with_a_checkpoint(number, tmp_path):
    with forked(resumable_script.main, tmp_path, 1e9) as (
        process,
        lines,
    ):  # its points are hours apart
        wait_until(lines, 1000)
        while not (tmp_path / "checkpoint-2.pt").exists():
            time.sleep(0.01)
        time.sleep(0.3)
        with pytest.raises(BlockingIOError, match="Another process is training in"):
            resumable_script.run(tmp_path, end=1e9)
        os.kill(process.pid, number)
        process.join(60)
        assert process.exitcode == -number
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
        (lambda path: torch.save({"format_version": 4}, path), "format version 4, which is newer"),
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
            with pytest.warns(UserWarning, match="is taken"):
                started.append(trainer_in(tmp_path / "run", resume=False).fit(1).log_dir.name)

    first = trainer_in(tmp_path / "run", resume=False, callbacks=[StartsAnother()])
    first.fit(1)
    assert started == ["run-2"]
    trainer_in(tmp_path / "run").fit(2)
    before = snapshot(tmp_path / "run")
    with pytest.warns(UserWarning, match="Another trainer has taken"):
        assert first.fit(3).log_dir.name == "run-3"
    assert snapshot(tmp_path / "run") == before
    assert read_scalars(tmp_path / "run-3" / "simulation")["Q"][[0, -1], 0].tolist() == [0, 3000]


def test_a_folder_that_was_deleted_and_taken_is_left_to_its_new_run(tmp_path):
    first = trainer_in(tmp_path / "run", resume=False)
    first.fit(1)
    shutil.move(tmp_path / "run", tmp_path / "backup")
    shutil.copytree(tmp_path / "backup", tmp_path / "run")
    assert first.fit(2).log_dir.name == "run"
    shutil.rmtree(tmp_path / "run")
    trainer_in(tmp_path / "run", resume=False).fit(7)
    before = snapshot(tmp_path / "run")
    with pytest.warns(UserWarning, match="goes on in .*run-2"):
        first.fit(3)
    assert snapshot(tmp_path / "run") == before


@pytest.mark.parametrize("resume", [True, False])
def test_a_call_that_failed_goes_on_from_its_own_checkpoint(resume, tmp_path, monkeypatch):
    blocks = []

    def inputs(count, generator):
        blocks.extend([count] * (count > 100))
        if len(blocks) == failing_block:
            blocks.append(count)
            raise ConnectionError
        return torch.randn(count, 100, generator=generator)

    failing_block = None
    expected = trainer_in(tmp_path / "whole", inputs=inputs).fit(20, times=5)
    monkeypatch.setattr("torchonline.training.loop.CHECKPOINT_SECONDS", 0)
    failing_block, trainer = (
        len(blocks) + 3,
        trainer_in(tmp_path / "run", inputs=inputs, resume=resume, callbacks=[to.Callback()]),
    )
    with pytest.raises(ConnectionError):
        trainer.fit(20, times=5)
    blocks.clear()
    assert_same_run(trainer.fit(20, times=5), expected)
    assert len(blocks) < 4  # all of the run takes 4


@pytest.mark.filterwarnings("ignore:No update takes place")
def test_a_cell_that_was_run_twice_is_no_obstacle(tmp_path):
    first, again = trainer_in(tmp_path), trainer_in(tmp_path)
    expected = [first.fit(t_max) for t_max in (2, 2, 4)][-1]
    again.fit(2)
    assert_same_run(again.fit(4), expected)


def test_replaying_an_interrupted_fit_says_that_it_ends_short(tmp_path):
    first = trainer_in(tmp_path, callbacks=[Signalling(3)])
    with pytest.raises(KeyboardInterrupt):
        first.fit(10, times=11)
    expected, again = first.fit(5, times=3), trainer_in(tmp_path)
    with pytest.warns(UserWarning, match="interrupted at t = 3"):
        again.fit(10, times=11)
    assert_same_run(again.fit(5, times=3), expected)


@pytest.mark.parametrize(("before", "after"), [(10, 15), (200, 210)])
def test_another_schedule_is_refused(before, after, tmp_path):
    def until(end):
        return to.Scheduled(to.GradientRule(0.5), lambda t: t < end)

    trainer_in(tmp_path, until(before), theory=None).fit(1)
    with pytest.raises(ValueError, match="the rule's answers"):
        trainer_in(tmp_path, until(after), theory=None).fit(1)


@pytest.mark.parametrize(
    ("before", "after"), [("linear", "relu"), (lambda u: u, lambda u: u.tanh())]
)
def test_another_watched_teacher_is_refused(before, after, tmp_path):
    def watching(activation):
        generator = torch.Generator().manual_seed(0)
        watch = {"w": to.Teacher(100, 3, activation=activation, generator=generator)}
        return trainer_in(tmp_path, watch=watch, theory=None)

    watching(before).fit(1, times=2)
    with pytest.raises(ValueError, match="activation"):
        watching(after).fit(1, times=2)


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
