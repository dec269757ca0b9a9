"""The public face of training."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch

from .._support import arguments
from .._support.messages import warn
from .._support.threads import plain_torch
from ..dynamics import checks
from ..dynamics.checks.advice import warn_of_likely_slips
from ..dynamics.observables import DivergenceWarning
from ..dynamics.problem import describe, starting_weight
from ..engines.selection import BACKENDS, ENGINES
from ..models import EnsembleTeachers, Student, Teacher
from ..results.datasets import to_dataset
from ..results.folder import check_log_dir
from ..results.result import Result
from ..rules.base import AnyRule
from ..theory.curve import METHODS
from .callbacks import Callback, check_callbacks
from .loop import Control, Loop
from .preparation import Request, check_feasible, prepare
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
        self._options = Options(
            replicas=arguments.integer("replicas", replicas),
            engine=arguments.choice("engine", engine, ENGINES),
            backend=arguments.choice("backend", backend, BACKENDS),
            theory=None if theory is None else arguments.choice("theory", theory, METHODS, "None"),
            test_size=arguments.integer("test_size", test_size, 0),
            callbacks=check_callbacks(callbacks),
            progress=None if progress is None else arguments.flag("progress", progress),
        )
        seed = None if seed is None else arguments.integer("seed", seed, 0)
        folder = check_log_dir(log_dir)
        if arguments.flag("resume", resume) and folder is None:
            raise ValueError("resume=True needs the log_dir that holds the checkpoints, got None.")
        with plain_torch():
            problem = describe(student, teacher, inputs, watch)
            checked = checks.check(problem, rule, starting_weight(student))
            check_feasible(checked, self._options, points=1)
            warn_of_likely_slips(checked)

        self.student, self.teacher, self.rule = student, teacher, rule
        self._inputs, self._watch = inputs, dict(watch or {})
        self._seed_was_drawn = seed is None
        self._seed = int(torch.randint(2**63 - 1, (), device="cpu")) if seed is None else seed
        self._log = None if folder is None else RunLog(folder, resume)
        self._control = Control()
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
        """Train until the clock reads `t_max`, and leave replica 0's weights in the student.

        A later call goes on, and returns the whole history. If the student was changed in between,
        every replica restarts from it.

        Args:
            times: how many points to record from now to `t_max`, or their times. Time t is
                sampled after round(t N) examples.
            teacher, rule: replace the trainer's from now on. Each replica keeps its student.
        """
        teacher = self.teacher if teacher is None else teacher
        rule = self.rule if rule is None else rule

        def commit(stage: Stage) -> Result:
            self.teacher, self.rule = teacher, rule
            return self._commit(stage)

        with plain_torch() as threads, ExitStack() as held:
            log, control = self._log, self._control
            request = Request(
                self.student, teacher, rule, self._inputs, self._watch, t_max, times,
                self._seed, self._seed_was_drawn, control.threads or threads,
            )  # fmt: skip
            stage = prepare(request, self._options, self._stage, log, held)
            if rule is not self.rule:
                warn_of_likely_slips(stage.fit.engine.rule)
            if stage is self._stage:
                return commit(stage)
            try:
                if stage.is_replay:
                    return commit(stage)
                # Not before now, so that bad input makes no folder.
                if log is not None and not log.is_held:
                    held.enter_context(log.held())
                detector = partial(self._change_detector, stage, teacher)
                return Loop(stage, self._options, log, control, commit, detector).run()
            finally:
                if stage is self._stage:  # also after Ctrl-C
                    _warn_of_divergence(stage)

    def _change_detector(self, stage: Stage, teacher: torch.nn.Module) -> Callable[[], None]:
        if not self._options.callbacks:
            return lambda: None
        is_called = stage.fit.problem.custom_teacher is not None  # and so free to move
        modules = {"student": self.student} | ({} if is_called else {"teacher": teacher})
        return change_detector(stage.fit.engine.rule, **modules)

    def _commit(self, stage: Stage) -> Result:
        weight, used = self.student.weight, stage.settings[-1]
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            weight.copy_(stage.weights(1)[0])
            self.student.examples_seen.fill_(stage.fit.engine.example)
        stage.written_back = weight.detach().clone()
        history, watched = stage.history, used["watch"]
        prediction, theory = stage.prediction.first(len(history)), None
        if prediction.methods:
            theory = to_dataset(prediction.history.values, history.times, watched)
            theory.attrs = {
                "method": ", ".join(prediction.methods),
                "error_estimate": prediction.error,
            }
        self._stage, self._seed = stage, used["seed"]
        self._result = Result(
            simulation=to_dataset(history.values, history.times, watched),
            theory=theory,
            theory_note=prediction.note,
            engine=used["engine"],
            backend=used["backend"],
            seed=self._seed,
            log_dir=None if self._log is None else self._log.folder,
            settings=copy.deepcopy(stage.settings),
        )
        return self._result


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
