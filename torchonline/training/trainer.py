"""The public face of training."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch

from .._support import arguments
from .._support.messages import warn
from .._support.threads import plain_torch
from ..dynamics.checks.advice import likely_slips
from ..dynamics.law import Law
from ..dynamics.observables import DivergenceWarning
from ..dynamics.state import LEAST_Q
from ..engines.selection import BACKENDS, ENGINES
from ..models import EnsembleTeachers, Student, Teacher
from ..results.datasets import to_dataset
from ..results.folder import check_log_dir
from ..results.result import Result
from ..rules.base import AnyRule
from ..theory.methods import METHODS
from .callbacks import Callback, check_callbacks
from .fit import MOST_STATE_NUMBERS
from .loop import Control, Loop
from .measurement import check_test_size
from .preparation import Setup, check_feasible, prepare
from .run_log import RunLog
from .stage import Options, Stage
from .tampering import change_detector


class Trainer:
    """Trains replicas of `student` on examples from `teacher`, one at a time, beside the theory.

    The modules are the initial condition and decide the device. Replicas start alike, and differ
    in their examples and noise.

    Args:
        seed: fixes the run for one version, engine, back end and device. None draws one from
            torch's global generator.
        engine: "weights" keeps N-dimensional vectors; "overlap" samples the same finite-N process
            at a cost that does not depend on N. "auto" takes the fastest that is valid.
        backend: "torch", "compiled" or "auto".
        theory: "analytic", "numeric", "auto" (which never blocks training) or None.
        inputs: "gaussian", "binary" (±1), a `[P, N]` tensor or array that is sampled with
            replacement, or a function `(count, generator) -> [count, N]`.
        test_size: measure `eps_test` on this many fresh inputs at each point.
        watch: other teachers, by name, against which to record `eps_watch`.
        log_dir: the folder for TensorBoard, `result.nc`, `curves.png` and checkpoints. If it is
            taken, the next free name is used.
        resume: go on from the checkpoints in `log_dir`, if there are any.
        progress: show a progress bar; None shows it on long runs in a terminal or a notebook.
    """

    def __init__(
        self,
        student: Student,
        teacher: Teacher | EnsembleTeachers,
        rule: AnyRule,
        *,
        replicas: int = 1,
        seed: int | None = None,
        engine: str = "auto",
        backend: str = "auto",
        theory: str | None = "auto",
        inputs: Any = "gaussian",
        test_size: int = 0,
        watch: Mapping[str, Teacher] | None = None,
        log_dir: str | PathLike | None = None,
        resume: bool = False,
        callbacks: Sequence[Callback] = (),
        progress: bool | None = None,
    ) -> None:
        options = Options(
            replicas=arguments.integer("replicas", replicas),
            engine=arguments.choice("engine", engine, ENGINES),
            backend=arguments.choice("backend", backend, BACKENDS),
            theory=None if theory is None else arguments.choice("theory", theory, METHODS, "None"),
            test_size=check_test_size(test_size),
            callbacks=check_callbacks(callbacks),
            progress=None if progress is None else arguments.flag("progress", progress),
        )
        seed = None if seed is None else arguments.integer("seed", seed, 0)
        folder = check_log_dir(log_dir)
        if arguments.flag("resume", resume) and folder is None:
            raise ValueError("resume=True needs the log_dir that holds the checkpoints, got None.")
        log = None if folder is None else RunLog(folder, resume)
        setup = Setup(
            student, teacher, rule, inputs, watch, options,
            seed=seed or 0, seed_was_drawn=seed is None, log=log, control=Control(),
        )  # fmt: skip
        self._warnings_given: set[str] = set()
        with plain_torch():
            law = setup.law(0.0)
            check_feasible(law, options, points=1)
            self._advise(law, student)
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))

        self.student, self.teacher, self.rule = student, teacher, rule
        self._setup = setup._replace(watch=dict(watch or {}), seed=seed, last_checked=law)
        self._stage: Stage | None = None
        self._result: Result | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*Options.__annotations__, "seed", "inputs", "watch", "log_dir", "resume"):
            raise AttributeError(f"{name} is fixed for a trainer's life; pass it to a new Trainer.")
        super().__setattr__(name, value)

    @property
    def t(self) -> float:
        """The trainer's clock: the examples that it has shown, over N."""
        return 0.0 if self._stage is None else self._stage.fit.t

    @property
    def result(self) -> Result | None:
        """What the last `fit` returned, or had recorded when it was interrupted."""
        return self._result

    def fit(
        self,
        t_max: float,
        *,
        times: Any = 201,
        teacher: Teacher | EnsembleTeachers | None = None,
        rule: AnyRule | None = None,
    ) -> Result:
        """Train until the clock reads `t_max`, and leave replica 0 in the student.

        A later call goes on, and returns the whole history. If the student was changed in between,
        every replica restarts from it.

        Args:
            times: how many points to record from now to `t_max`, or their times. Time t is
                sampled after round(t N) examples.
            teacher, rule: replace the trainer's from now on. Each replica keeps its student.
        """
        setup = setup_of(self)
        given = {"teacher": teacher, "rule": rule}
        changes: dict[str, Any] = {
            name: value for name, value in given.items() if value is not None
        }
        return fit_with(self, setup._replace(**changes), t_max, times)

    def _advise(self, law: Law, student: Student) -> None:
        for message in likely_slips(law, student):
            self._warn_once(message)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warn(message)

    def _commit(self, setup: Setup, stage: Stage) -> Result:
        """Make the stage the trainer's state, and return the result so far."""
        stage.write_back(setup.student)
        history, used = stage.shown(stage.history), stage.settings[-1]
        prediction, theory = stage.prediction.first(len(history)), None
        if prediction.methods:
            theory = to_dataset(
                stage.shown(prediction.history).values, history.times, used["watch"]
            )
            theory.attrs = {
                "method": ", ".join(prediction.methods),
                "error_estimate": prediction.error,
            }
        self.teacher, self.rule, self._stage = setup.teacher, setup.rule, stage
        self._setup = self._setup._replace(seed=used["seed"], last_checked=stage.law)
        self._result = Result(
            simulation=to_dataset(history.values, history.times, used["watch"]),
            theory=theory,
            theory_note=prediction.note,
            engine=used["engine"],
            backend=used["backend"],
            seed=used["seed"],
            log_dir=None if setup.log is None else setup.log.folder,
            settings=copy.deepcopy(stage.settings),
        )
        return self._result


def setup_of(trainer: Trainer) -> Setup:
    """What the trainer's next fit would use."""
    return trainer._setup._replace(
        student=trainer.student, teacher=trainer.teacher, rule=trainer.rule
    )


def fit_with(trainer: Trainer, setup: Setup, t_max: Any, times: Any) -> Result:
    """`trainer.fit` with a changed `setup_of(trainer)`, as a sweep needs for its points."""
    with plain_torch() as threads, ExitStack() as held:
        log, commit = setup.log, partial(trainer._commit, setup)
        stage = prepare(setup, t_max, times, trainer._stage, setup.control.threads or threads, held)
        trainer._advise(stage.law, setup.student)
        if stage is trainer._stage:
            return commit(stage)
        try:
            if stage.is_replay:
                return commit(stage)
            # Not before now, so that bad input makes no folder.
            if log is not None and not log.is_held:
                held.enter_context(log.held())
            detector = partial(change_detector, stage.law, setup, trainer)
            return Loop(stage, setup.options, log, setup.control, commit, detector).run()
        finally:
            if stage is trainer._stage:  # also after Ctrl-C
                _warn_of_divergence(stage)
                for message in _what_was_lost(stage, setup.student):
                    trainer._warn_once(message)


def _what_was_lost(stage: Stage, student: Student) -> Iterator[str]:
    if stage.law.memory_shape is not None and not stage.fit.records_memory:
        yield (
            f"The result has no rule_state, which would take more than {MOST_STATE_NUMBERS:,} "
            "numbers. To record it, lower replicas or times."
        )
    if stage.fit.has_lost_a_direction:
        yield (
            "A unit shrank to nothing within a few examples, so that float64 lost its direction. "
            "From then on eps_g and R_J are those of a zero student. Lower the shrinkage."
        )
    elif stage.fit.has_held_a_length:
        yield (
            f"A unit's Q fell below {LEAST_Q:g}. It is held there so that it keeps its direction, "
            "on which eps_g and R_J depend; from then on Q, l and R are too large."
        )
    if stage.was_rescaled:
        yield (
            f"The student's length is beyond what {student.weight.dtype} can hold, so its weights "
            "are written back with their direction but another length. The results and later fits "
            "are not affected. To keep the length, make the student with dtype=torch.float64."
        )


def _warn_of_divergence(stage: Stage) -> None:
    times, theory_time = stage.fit.diverged_at, stage.prediction.diverged_at
    now = times[np.isfinite(times)]
    if len(now):
        what = f"{len(now)} of {len(times)} replicas diverged, the first by t = {now.min():g}"
    elif theory_time is not None and theory_time <= stage.fit.t and np.isnan(times).all():
        what = f"The theory diverged at t = {theory_time:g}"
    else:
        return
    warn(
        f"{what}; values are NaN from then on. The student's length passed 10⁴ (1 + t) times its "
        "starting scale, or the rule returned NaN. A lower learning rate usually helps.",
        DivergenceWarning,
    )
