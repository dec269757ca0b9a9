"""The public face of training."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike
from typing import Any

import torch
import xarray as xr

from .._support import arguments
from .._support.messages import warn
from .._support.threads import plain_torch
from ..dynamics.building import build_model
from ..dynamics.config import Config, Students
from ..dynamics.description import Teachers
from ..dynamics.model import Model
from ..dynamics.observables import Observable
from ..engines.selection import BACKENDS, ENGINES
from ..models import Teacher
from ..results.datasets import to_dataset
from ..results.deferred import later
from ..results.folder import check_log_dir
from ..results.result import Result
from ..rules.base import AnyRule
from ..theory.analysis.fluctuations import refuse_taken_names
from ..theory.methods import METHODS
from .callbacks import Callback, check_callbacks
from .feasibility import check_feasible
from .history import History
from .loop import Control, Loop
from .measurement import check_test_size
from .notices import warn_of_divergence, warn_of_no_update, warn_of_repeated_call, what_was_lost
from .preparation import Setup, prepare
from .run_log import RunLog
from .stage import Options, Stage
from .starts import check_starts
from .tampering import change_detector

Rules = AnyRule | Mapping[str, AnyRule]
Tutors = Mapping[str, str | Sequence[str]]


class Trainer:
    """Trains replicas of `student` on examples from `teacher`, one at a time, beside the theory.

    The modules are the initial condition and decide the device. Replicas differ in their examples
    and noise.

    Args:
        student, rule: or dicts of them by name, for learners that see the same examples.
        teacher: or `Clusters`, which give the inputs too.
        seed: fixes the run for one version, engine, back end and device. None draws one from
            torch's global generator.
        engine: "weights" keeps N-dimensional vectors; "overlap" samples the same finite-N process
            at a cost that does not depend on N. "auto" takes the fastest that is valid.
        backend: "torch", "compiled" or "auto".
        theory: "auto" gives the mean of these runs where that can be had, and never blocks
            training. "analytic" and "numeric" give the ODE's solution. None gives none.
        inputs: "gaussian", `GaussianInputs`, "binary" (±1), a `[P, N]` tensor or array that is
            sampled with replacement, or a function `(count, generator) -> [count, N]`.
        test_size: measure `eps_test` on this many fresh inputs at each point; on data,
            `eps_train` on at most this many of its rows.
        watch: other teachers, by name, against which to record `eps_watch`.
        starts: for the first fit. "shared" starts every replica from the student, "random" turns it
            by a random rotation for each, and a `[replicas, units, N]` tensor gives the weights.
        observe: functions of the overlaps to record, such as `{"m": lambda o: o.R[..., 0, 0]}`.
        batch_size: this many examples meet the same weights, and their updates are then added up.
        learns_from: `{"pupil": "tutor"}` takes a learner's labels from another, or from a list of
            others in turn. The rest learn from `teacher`.
        vote: the learners whose joint errors, `eps_vote` and `eps_mean`, are recorded.
        fluctuations: adds `eps_g_std`, `R_std` and so on to the theory: one run's standard
            deviation at this N.
        log_dir: the folder for TensorBoard, `result.nc`, `curves.png` and checkpoints. If it is
            taken, a warning names the folder that is used instead.
        resume: go on from the checkpoints in `log_dir`, if there are any.
        progress: show a progress bar; None shows it on long runs in a terminal or a notebook.
    """

    def __init__(
        self,
        student: Students,
        teacher: Teachers,
        rule: Rules,
        *,
        replicas: int = 1,
        seed: int | None = None,
        engine: str = "auto",
        backend: str = "auto",
        theory: str | None = "auto",
        inputs: Any = "gaussian",
        test_size: int = 0,
        watch: Mapping[str, Teacher] | None = None,
        starts: Any = "shared",
        observe: Mapping[str, Observable] | None = None,
        batch_size: int = 1,
        learns_from: Tutors | None = None,
        vote: Sequence[str] | None = None,
        fluctuations: bool = False,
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
            fluctuations=arguments.flag("fluctuations", fluctuations),
        )
        if fluctuations and theory is None:
            raise ValueError("fluctuations=True adds to the theory, which theory=None turns off.")
        seed = None if seed is None else arguments.integer("seed", seed, 0)
        folder = check_log_dir(log_dir)
        if arguments.flag("resume", resume) and folder is None:
            raise ValueError("resume=True needs the log_dir that holds the checkpoints, got None.")
        log = None if folder is None else RunLog(folder, resume)
        given = Config(
            student, teacher, rule, inputs, watch, batch_size, learns_from, vote, observe
        )
        self._warnings_given: set[str] = set()
        with plain_torch():
            model = build_model(given)
            starts = check_starts(starts, model, options.replicas)
            has_weights = isinstance(starts, torch.Tensor)
            check_feasible(model, options, 1, has_weights or starts == "random", has_weights)
            if fluctuations:
                refuse_taken_names(model)
            self._advise(model, given)
        seed_was_drawn = seed is None
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))

        self.student, self.teacher, self.rule = student, teacher, rule
        given = given._replace(
            watch=dict(watch or {}),
            learns_from=copy.deepcopy(learns_from),
            vote=[model.names[index] for index in model.voters] or None,
            observe=model.observables or None,
        )
        self._setup = Setup(given, starts, options, seed, seed_was_drawn, log, Control(), model)
        self._stage: Stage | None = None
        self._result: Result | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            place = "to fit" if name == "learns_from" else "to a new Trainer"
            raise AttributeError(f"trainer.{name} is fixed, and cannot be set; pass it {place}.")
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
        teacher: Teachers | None = None,
        rule: Rules | None = None,
        learns_from: Tutors | None = None,
    ) -> Result:
        """Train until the clock reads `t_max`, and leave replica 0 in the student.

        A later call goes on, and returns the whole history. If the student was changed in between,
        every replica restarts from it.

        Args:
            times: how many points to record from now to `t_max`, or their times. Time t is
                sampled after round(t N) examples.
            teacher, rule: replace the trainer's from now on. Each replica keeps its student.
                A dict of rules need name only the learners whose rule changes.
            learns_from: replaces the trainer's from now on. With {} all learn from the teacher.
        """
        setup = setup_of(self)
        if isinstance(rule, Mapping) and None not in (names := setup.given.students):
            old = self.rule if isinstance(self.rule, Mapping) else dict.fromkeys(names, self.rule)
            rule = {**old, **rule}  # type: ignore[dict-item]
        changes: dict[str, Any] = {"teacher": teacher, "rule": rule, "learns_from": learns_from}
        given = setup.given._replace(**{k: v for k, v in changes.items() if v is not None})
        return fit_with(self, setup._replace(given=given), t_max, times)

    def _advise(self, model: Model, given: Config) -> None:
        for message in model.advice:
            self._warn_once(message)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warn(message)

    def _commit(self, setup: Setup, stage: Stage) -> Result:
        """Make the stage the trainer's state, and return the result so far."""
        stage.write_back(setup.given)
        history, used = stage.shown(stage.history), stage.settings[-1]
        prediction, theory = stage.prediction.first(len(history)), None
        names = used["watch"], stage.model.names
        if prediction.methods:
            theory = later(_dataset, stage.shown(prediction.history), names, prediction.attributes)
        self.teacher, self.rule, self._stage = setup.given.teacher, setup.given.rule, stage
        given = self._setup.given._replace(learns_from=used.get("learns_from"))
        self._setup = self._setup._replace(given=given, seed=used["seed"], last_checked=stage.model)
        self._result = Result(
            simulation=later(_dataset, history, names, {}),
            theory=theory,
            theory_note=prediction.note,
            engine=used["engine"],
            backend=used["backend"],
            seed=used["seed"],
            log_dir=None if setup.log is None else setup.log.folder,
            settings=later(copy.deepcopy, stage.settings),
        )
        return self._result


_FIXED = inspect.signature(Trainer).parameters.keys() - {"student", "teacher", "rule"}


def _dataset(
    history: History, names: Sequence[Sequence[str]], attributes: dict[str, Any]
) -> xr.Dataset:
    dataset = to_dataset(history.values, history.times, *names)
    dataset.attrs = attributes
    return dataset


def stage_of(trainer: Trainer) -> Stage:
    """The last fit, with all that came before it."""
    assert trainer._stage is not None
    return trainer._stage


def setup_of(trainer: Trainer) -> Setup:
    """What the trainer's next fit would use."""
    setup = trainer._setup
    given = setup.given._replace(
        student=trainer.student, teacher=trainer.teacher, rule=trainer.rule
    )
    return setup._replace(given=given)


@contextmanager
def steered(trainer: Trainer, setup: Setup) -> Iterator[None]:
    """For a while, `trainer.fit` uses this changed `setup_of(trainer)`, as a sweep's points do."""
    own = trainer._setup
    trainer._setup, trainer.teacher = setup, setup.given.teacher
    try:
        yield
    finally:
        trainer._setup = trainer._setup._replace(
            options=own.options, log=own.log, control=own.control, is_checked=False
        )


def fit_with(trainer: Trainer, setup: Setup, t_max: Any, times: Any) -> Result:
    """The work of `trainer.fit`, whose teacher and rule are in `setup`."""
    with plain_torch() as threads, ExitStack() as held:
        log, commit = setup.log, partial(trainer._commit, setup)
        stage = prepare(setup, t_max, times, trainer._stage, setup.control.threads or threads, held)
        trainer._advise(stage.model, setup.given)
        for message in stage.prediction.shortfalls:
            trainer._warn_once(message)
        if stage is trainer._stage:
            warn_of_repeated_call(trainer.t)
            return commit(stage)
        warn_of_no_update(stage)
        try:
            if stage.is_replay:
                assert log is not None
                log.note(stage)
                return commit(stage)
            # Not before now, so that bad input makes no folder.
            if log is not None and not log.is_held:
                held.enter_context(log.held())
            detector = partial(change_detector, stage.model, setup, trainer)
            return Loop(stage, setup.options, log, setup.control, commit, detector).run()
        finally:
            if stage is trainer._stage:  # also after Ctrl-C
                warn_of_divergence(stage)
                for message in what_was_lost(stage):
                    trainer._warn_once(message)
