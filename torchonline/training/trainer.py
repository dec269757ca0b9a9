"""`Trainer`, which checks its arguments once, and makes a `Run` for each call of `fit`."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch
import xarray as xr

from .._support import arguments
from .._support.messages import warn
from .._support.reproducibility import plain_torch
from ..dynamics.building import build_model
from ..dynamics.config import Students
from ..dynamics.description import Teachers
from ..dynamics.model import Model
from ..dynamics.observables import Observable
from ..dynamics.scoring import ErrorFunction
from ..dynamics.starting import Carry
from ..dynamics.variables import any_student_has_head
from ..engines.selection import BACKENDS, ENGINES
from ..models import Teacher
from ..results.datasets import History, to_dataset
from ..results.folder import RUN, folder_for
from ..results.result import Result, deferred
from ..rules.base import AnyRule
from ..theory.analysis.fluctuations import refuse_taken_names
from ..theory.integration import METHODS
from . import notices
from .callbacks import Callback
from .config import TrainerConfig, check_callbacks, check_starts, check_test_size
from .loop import FitControl, TrainingLoop
from .preparation import check_feasible, prepare
from .run import Run
from .signature import Signature, in_words, live_signature
from .store import RunStore

Rules = AnyRule | Mapping[str, AnyRule]
Tutors = Mapping[str, str | Sequence[str]]

# Called before a fit trains. A scan sets it, since it cannot see its function's trainers otherwise.
CHECK_BEFORE_FIT = ContextVar[Callable[[TrainerConfig, Model], None] | None]("check", default=None)


class Trainer:
    """Trains replicas of `student` on examples from `teacher`, one at a time, beside the theory.

    The modules are the initial condition and decide the device. Replicas differ in their examples
    and noise.

    Args:
        student, rule: one of each, or dicts by name for learners that see the same examples.
        teacher: a `Teacher` or `EnsembleTeachers`; or `Clusters` or `Data(x, y)`, which give the
            inputs too.
        replicas: how many independent runs to make.
        seed: fixes the run for one version, engine, back end and device. None draws one from
            torch's global generator.
        engine: "weights" keeps N-dimensional vectors; "overlap" samples the same finite-N process
            at a cost that does not depend on N. "auto" takes the fastest that is valid.
        backend: "torch", "compiled" or "auto".
        theory: "auto" predicts the mean of these runs, and trains without a theory if it cannot.
            "analytic" and "numeric" give the ODE's solution. None skips the theory.
        inputs: "gaussian", `GaussianInputs`, "binary" (±1), a `TrainingSet`, `Data(x)` or just its
            `[P, N]` array, or a function `(count, generator) -> [count, N]`.
        test_size: measure `eps_test` on this many fresh inputs at each point. On data it limits
            `eps_train` to this many sampled rows.
        watch: other teachers, by name, against which to record `eps_watch`.
        starts: for the first fit. "shared" starts every replica from the student, "random" turns it
            by a random rotation for each, and a `[replicas, units, N]` tensor gives the weights.
        observe: functions of the overlaps to record, such as `{"m": lambda o: o.R[..., 0, 0]}`.
        errors: `{"name": f}` records the mean of `f(output, target)` over the inputs, like `eps_g`.
        batch_size: the weights stay fixed for this many examples, whose updates are then added up.
        learns_from: `{"pupil": "tutor"}` takes a learner's labels from another, or from a list of
            others in turn. The rest learn from `teacher`.
        vote: the learners whose joint errors, `eps_vote` and `eps_mean`, are recorded.
        fluctuations: adds `eps_g_std`, `R_std` and so on to the theory: one run's standard
            deviation at this N.
        log_dir: the folder for TensorBoard, `result.nc`, `curves.png` and checkpoints. If it is
            taken, a warning names the folder that is used instead.
        resume: go on from the checkpoints in `log_dir`, if there are any.
        callbacks: instances of `Callback`, which can watch a fit and stop it.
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
        errors: Mapping[str, ErrorFunction] | None = None,
        batch_size: int = 1,
        learns_from: Tutors | None = None,
        vote: Sequence[str] | None = None,
        fluctuations: bool = False,
        log_dir: str | PathLike | None = None,
        resume: bool = False,
        callbacks: Sequence[Callback] = (),
        progress: bool | None = None,
    ) -> None:
        config = TrainerConfig(
            student=student,
            teacher=teacher,
            rule=rule,
            inputs=inputs,
            watch=watch,
            batch_size=batch_size,
            learns_from=learns_from,
            vote=vote,
            observe=observe,
            errors=errors,
            replicas=arguments.integer("replicas", replicas),
            engine=arguments.choice("engine", engine, ENGINES),
            backend=arguments.choice("backend", backend, BACKENDS),
            theory=None if theory is None else arguments.choice("theory", theory, METHODS, "None"),
            test_size=check_test_size(test_size),
            callbacks=check_callbacks(callbacks),
            progress=None if progress is None else arguments.flag("progress", progress),
            fluctuations=arguments.flag("fluctuations", fluctuations),
            starts=starts,
            seed=0 if seed is None else arguments.integer("seed", seed, 0),
            seed_was_drawn=seed is None,
        )
        if fluctuations and theory is None:
            raise ValueError("fluctuations=True adds to the theory, which theory=None turns off.")
        folder = folder_for(RUN, log_dir, resume)
        self._warnings_given: set[str] = set()
        with plain_torch():
            model = build_model(config)
            config = replace(config, starts=check_starts(starts, model, config.replicas))
            check_feasible(model, config, points=1)
            if fluctuations:
                refuse_taken_names(model)
            self._warn_once(*model.advice)
        if seed is None:  # only now, so that a refused trainer draws nothing
            config = replace(config, seed=int(torch.randint(2**63 - 1, (), device="cpu")))

        self.student, self.teacher, self.rule = student, teacher, rule
        self._given = replace(  # with copies of the containers, which the caller may change
            config,
            watch=dict(watch or {}),
            learns_from=copy.deepcopy(learns_from),
            vote=[model.names[index] for index in model.voters] or None,
            observe=model.observables or None,
            errors=model.errors or None,
        )
        self._last_model = model  # its checks and traces are reused for rules that stay the same
        self._last_run: Run | None = None
        self._run_store = None if folder is None else RunStore(folder)
        self._fit_control = FitControl()
        self._result: Result | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            place = "to fit" if name in ("learns_from", "inputs") else "to a new Trainer"
            raise AttributeError(f"trainer.{name} is fixed, and cannot be set; pass it {place}.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        if "_result" not in vars(self):  # a traceback may show one that was refused
            return super().__repr__()
        model, store = self._last_model, self._run_store
        folder = "" if store is None else f", log_dir={str(store.path)!r}"
        learners = f", learners={list(model.names)}" if model.names else ""
        return (
            f"{type(self).__name__}(N={model.size}{learners}, rule={in_words(self.rule)}, "
            f"replicas={self._given.replicas}, t={self.t:g}{folder})"
        )

    @property
    def t(self) -> float:
        """The trainer's clock, which is the number of examples that it has shown, over N."""
        return 0.0 if self._last_run is None else self._last_run.t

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
        inputs: Any = None,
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
            inputs: replaces the trainer's from now on. The same set goes on within its epoch.
        """
        config = config_of(self)
        if isinstance(rule, Mapping) and None not in (names := config.students):
            old = self.rule if isinstance(self.rule, Mapping) else dict.fromkeys(names, self.rule)
            rule = {**old, **rule}  # type: ignore[dict-item]
        changes: dict[str, Any] = {"teacher": teacher, "rule": rule, "learns_from": learns_from}
        changes["inputs"] = inputs
        config = replace(config, **{k: v for k, v in changes.items() if v is not None})

        with plain_torch() as threads, ExitStack() as held:
            control, previous = self._fit_control, self._last_run
            store = control.store or self._run_store
            control = replace(control, store=store, threads=control.threads or threads)
            run = prepare(config, t_max, times, self._last_model, previous, control, held)
            if (check := CHECK_BEFORE_FIT.get()) is not None:
                check(config, run.model)
            self._warn_once(*run.model.advice, *run.prediction.warnings)
            commit = partial(self._commit, config, store)
            if run is previous:
                notices.warn_of_repeated_call(self.t)
                return commit(run)
            notices.warn_of_no_update(run)
            try:
                if store is not None and run.is_replay:
                    store.note_variables(run)
                    return commit(run)
                if store is not None:  # not before now, so that bad input makes no folder
                    held.enter_context(store.held())
                signature = partial(_watched_signature, self, run.model, config)
                return TrainingLoop(run, config, control, commit, signature).finish()
            finally:
                if run is self._last_run:  # also after Ctrl-C
                    notices.warn_of_divergence(run)
                    self._warn_once(*notices.what_was_lost(run))

    def _warn_once(self, *messages: str) -> None:
        for message in messages:
            if message not in self._warnings_given:
                self._warnings_given.add(message)
                warn(message)

    def _commit(self, config: TrainerConfig, store: RunStore | None, run: Run) -> Result:
        """Make the run the trainer's state, and return the result so far."""
        run.write_back(config)
        history, used = run.shown(run.history), run.settings[-1]
        prediction, theory = run.prediction.first(len(history)), None
        names = used["watch"], run.model.names, any(map(any_student_has_head, run.settings))
        if prediction.methods:
            theory = deferred(_dataset, run.shown(prediction.history), names, prediction.attributes)
        self.teacher, self.rule = config.teacher, config.rule
        self._given = replace(config, learns_from=used.get("learns_from"), seed=used["seed"])
        self._last_model, self._last_run = run.model, run
        self._result = Result(
            simulation=deferred(_dataset, history, names, {}),
            theory=theory,
            theory_note=prediction.note,
            engine=used["engine"],
            backend=used["backend"],
            seed=used["seed"],
            log_dir=None if store is None else store.path,
            settings=deferred(copy.deepcopy, run.settings),
        )
        return self._result


_ATTRIBUTES = ("student", "teacher", "rule")  # the arguments that can be set between fits
_FIXED = inspect.signature(Trainer).parameters.keys() - _ATTRIBUTES


def _dataset(history: History, names: tuple[Any, ...], attributes: dict[str, Any]) -> xr.Dataset:
    dataset = to_dataset(history.values, history.times, *names)
    dataset.attrs = attributes
    return dataset


def _watched_signature(trainer: Trainer, model: Model, config: TrainerConfig) -> Signature:
    """All that a running fit has read: which objects the trainer holds, and what is in them."""
    exact: dict[str, Any] = {}
    for name in _ATTRIBUTES:
        value = getattr(trainer, name)
        parts = value.items() if isinstance(value, Mapping | torch.nn.ModuleDict) else [("", value)]
        exact[f"the {name} of the trainer"] = [(key, id(part)) for key, part in parts]
    return Signature(exact=exact | (live_signature(model, config).exact or {}))


# The functions below are for sweeps. As methods they could clash with those of a user's subclass.


def config_of(trainer: Trainer) -> TrainerConfig:
    """What the trainer's next fit would use."""
    return replace(trainer._given, **{name: getattr(trainer, name) for name in _ATTRIBUTES})


def checked_model(trainer: Trainer) -> Model:
    """Check the trainer's modules and rules as they are now. Call it under `plain_torch`."""
    trainer._last_model = build_model(config_of(trainer), Carry(trainer._last_model, trainer.t))
    return trainer._last_model


def last_run(trainer: Trainer) -> Run:
    assert trainer._last_run is not None
    return trainer._last_run


def own_store(trainer: Trainer) -> RunStore | None:
    return trainer._run_store


@contextmanager
def controlled(trainer: Trainer, config: TrainerConfig, control: FitControl) -> Iterator[None]:
    """Give the trainer another `config`, and run its fits under `control` for a while."""
    own = trainer._fit_control
    trainer._given, trainer.teacher, trainer._fit_control = config, config.teacher, control
    try:
        yield
    finally:
        trainer._fit_control = own
