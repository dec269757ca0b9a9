"""One point's work, as an executor receives it: in this process or in another."""

import pickle
import threading
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import torch

from .._support.messages import collected_warnings
from .._support.seeds import GLOBAL_GENERATORS
from .._support.threads import one_torch_thread, plain_torch
from .._support.version import __version__
from ..dynamics.building import build_model
from ..dynamics.divergence import DivergenceWarning
from ..dynamics.starting import Carry
from ..results.folder import Signature
from ..training.loop import Control
from ..training.preparation import Setup
from ..training.schedule import ResumedTimes
from ..training.trainer import Trainer, setup_of, stage_of, steered
from . import building, old_points, own_fit
from .identity import changed_since, identify
from .outcome import Misuse, Outcome
from .point_log import PointLog


@dataclass(frozen=True, eq=False)
class SweepSpec:
    """What all points share. Other threads and processes lack the caller's torch defaults."""

    build: Callable[..., Trainer]
    t_max: float
    times: Any
    seed: int
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    device: torch.device = field(default_factory=torch.get_default_device)


class Task:
    """Builds a point's trainer, and fits it unless only its identity is wanted.

    Pickling sends it with cloudpickle, which takes along what a script or a notebook defines.
    `control` and `folder` stay behind.
    """

    def __init__(self, plan: SweepSpec, arguments: dict[str, Any], trains: bool) -> None:
        self._plan, self._arguments, self._trains = plan, arguments, trains
        self.control = Control(threads=1)
        self.folder: tuple[Signature, str] | None = None  # the sweep's, and the point's name in it
        self.log: PointLog | None = None
        self.thread: int | None = None  # while it runs in this process
        self.parcel: Parcel | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.parcel = self.parcel or Parcel((self._plan, self._arguments, self._trains))
        return _arrived, (self.parcel,)

    def run(self) -> Outcome:
        self.thread = threading.get_ident()
        try:
            # One thread also keeps a forked worker out of OpenMP, where it would hang.
            with one_torch_thread(), collected_warnings() as warnings:
                outcome = self._build_and_fit()
        except Misuse:
            raise
        except Exception as error:
            if self.log is not None and self.log.write_error is not None:
                raise FolderFailed from self.log.write_error
            return Outcome.of_error(error)
        finally:
            self.thread = None
        for message, category in warnings:
            if issubclass(category, DivergenceWarning):
                outcome.failure = message
            else:
                outcome.warnings.append(message)
        return outcome

    def _build_and_fit(self) -> Outcome:
        plan = self._plan
        with building.seeded(plan.seed):
            if self.control.cancelled.is_set():
                raise KeyboardInterrupt
            with nullcontext() if plan.device.type == "cpu" else plan.device:
                trainer = building.check_built(plan.build(**self._arguments))
            with plain_torch():
                setup = setup_of(trainer)
                model = build_model(setup.given, Carry(setup.last_checked, trainer.t))
                identity = identify(setup, model, trainer.t)
            if has_own_fit := own_fit.has_own_fit(trainer):
                identity["settings"] |= own_fit.describe_fit(trainer)
            if not self._trains:
                return Outcome(identity=identity, error_factors=old_points.error_factors(model))
            building.refuse_trained_students(setup)
            setup = self._as_a_point(setup._replace(last_checked=model), identity)
            if has_own_fit:
                return replace(self._fit_in_turn(trainer, setup), identity=identity)
            with plain_torch():
                setup = building.isolated(setup, model)._replace(is_checked=True)

        with steered(trainer, setup):
            trainer.fit(plan.t_max, times=plan.times)
        outcome = Outcome.of_stage(stage_of(trainer))

        with GLOBAL_GENERATORS, plain_torch():
            if changed := changed_since(identity, model):
                raise Misuse(
                    f"During a point's fit, {' and '.join(changed)} changed. Points run side by "
                    "side, so build must not write to a variable or object that they share. "
                    "Make it inside build, or pass the value as an argument."
                )
        outcome.identity = identity
        return outcome

    def _as_a_point(self, setup: Setup, identity: dict[str, Any]) -> Setup:
        if self.folder is not None:
            self.log = PointLog(*self.folder, identity, self.control.cancelled)
        options = replace(setup.options, progress=False)
        return setup._replace(control=self.control, log=self.log, options=options)

    def _fit_in_turn(self, trainer: Trainer, setup: Setup) -> Outcome:
        """Like `build`, a user's own `fit` may draw random numbers, and change what points share.

        So it runs right after its `build`, while no other can.
        """
        plan = self._plan
        times = plan.times.given if isinstance(plan.times, ResumedTimes) else plan.times
        with (
            nullcontext() if plan.device.type == "cpu" else plan.device,
            own_fit.weights_put_back(trainer.teacher),
            steered(trainer, setup),
        ):
            result = trainer.fit(plan.t_max, times=times)
        return own_fit.outcome_of(trainer.result if result is None else result)


class FolderFailed(Exception):
    """Carries the error of a full disk past the handling of a point's own errors."""


class Parcel:
    """A task in transit. It is opened inside the call, where an error cannot break a pool."""

    def __init__(self, content: tuple[SweepSpec, dict[str, Any], bool]) -> None:
        self._version = __version__
        self._nonce = uuid.uuid4().hex  # Dask would answer an equal task from its memory
        self.refusal: str | None = None
        try:
            self._content = cloudpickle.dumps(content)
        except Exception as error:  # anything's __reduce__ may raise anything
            self.refusal = (
                f"build, or a value of grid, cannot be sent to the executor's workers ({error}). "
                "Make that object inside build, or use executor=None, which sends nothing."
            )

    def run(self) -> Outcome:
        if self.refusal is not None:
            raise Misuse(self.refusal)
        if self._version != __version__:
            raise Misuse(
                f"A worker has torchonline {__version__}, and the client {self._version}; "
                "install the same version on both."
            )
        try:
            with one_torch_thread(), GLOBAL_GENERATORS:
                plan, arguments, trains = pickle.loads(self._content)
        except Exception as error:
            raise Misuse(
                f"A worker cannot load build, or a value of grid ({error!r}). Install the modules "
                "that it needs on every worker, or define it in the script itself."
            ) from error
        torch.set_default_dtype(plan.dtype)
        return Task(plan, arguments, trains).run()


def _arrived(parcel: Parcel) -> Parcel:
    return parcel


def run_point(task: Task | Parcel) -> Outcome:
    return task.run()
