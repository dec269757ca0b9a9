"""The work for one point of a sweep: building its trainer, and fitting it.

No point may depend on the points before it or beside it. So each `build` runs alone, with seeded
generators, and its trainer gets copies of what another `build` could alter.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .._support.reproducibility import GLOBAL_GENERATORS, plain_torch
from ..dynamics.model import Model
from ..training.config import ResumedTimes, TrainerConfig
from ..training.signature import Signature, model_fingerprints
from ..training.store import RunStore
from ..training.trainer import Trainer, checked_model, config_of, controlled, last_run, own_store
from . import old_points
from .job_base import BUILD_OR_GPU_FIT, Job, JobSpec, seeded
from .point_result import PointResult, SweepError
from .point_signature import callback_signature, changed_answers, has_own_fit, point_signature


@dataclass(frozen=True, eq=False, kw_only=True)
class SweepSpec(JobSpec):
    """What all points of a sweep share. Its `function` is the user's `build`."""

    t_max: float
    times: Any
    trains: bool = True
    is_serial: bool = False  # whether each point ends before the next is built
    is_stored: bool = False  # whether the sweep has a folder, which needs the points' signatures


class _BuiltPoint(NamedTuple):
    trainer: Trainer
    config: TrainerConfig
    model: Model
    fingerprints: dict[str, torch.Tensor] | None  # None if no other code runs during its fit
    identity: dict[str, Any]


class PointJob(Job):
    """Builds a point's trainer, and fits it unless only its signature is wanted."""

    function_name = "build"
    spec: SweepSpec

    def work(self) -> PointResult:
        with BUILD_OR_GPU_FIT:
            built = self._build()
            if isinstance(built, PointResult):
                return built
            if built.model.device.type == "cuda":
                return self._fit(built)
        return self._fit(built)

    def _build(self) -> PointResult | _BuiltPoint:
        """Call `build`. Returns the point's result if no fit is left to do."""
        spec, control = self.spec, self.control
        with seeded(spec.seed):
            trainer = _check_built(self.call_function())
            with plain_torch():
                model, config = checked_model(trainer), config_of(trainer)
                is_exposed = bool(config.callbacks) or not self.spec.is_serial
                fingerprints = model_fingerprints(model) if is_exposed else None
                signature = point_signature(trainer, model) if spec.is_stored else Signature()
            identity, callbacks = signature.to_json(), {}
            if spec.is_stored:
                callbacks["callbacks"] = callback_signature(config.callbacks).to_json()
            if not spec.trains:
                factors = old_points.error_factors(model)
                return PointResult(identity=identity | callbacks, error_factors=factors)
            # Callbacks affect the numbers only if they stop the fit.
            control.on_stop = lambda: identity.update(callbacks)
            self.claim_students(config, model)
            if self.place is not None:
                control.store = RunStore(*self.place, signature)
            if has_own_fit(trainer):
                return replace(self._call_own_fit(trainer, config), identity=identity)
            with plain_torch():
                config = _with_own_teachers(config, model)
        return _BuiltPoint(trainer, config, model, fingerprints, identity)

    def _fit(self, built: _BuiltPoint) -> PointResult:
        spec, control = self.spec, self.control
        trainer, config, model, fingerprints, identity = built
        control.is_model_checked = True
        with controlled(trainer, config, control):
            trainer.fit(spec.t_max, times=spec.times)
        result = PointResult.of_run(last_run(trainer))
        if fingerprints is not None:
            _refuse_shared_variables(fingerprints, model)
        return replace(result, identity=identity)

    def _call_own_fit(self, trainer: Trainer, config: TrainerConfig) -> PointResult:
        """Call a subclass's `fit` right after its `build`, while no other `build` can run.

        Like `build`, it may draw random numbers, and change what points share.
        """
        spec = self.spec
        times = spec.times.given if isinstance(spec.times, ResumedTimes) else spec.times
        with (
            spec.default_device(),
            _weights_put_back(trainer.teacher),
            controlled(trainer, config, self.control),
        ):
            result = trainer.fit(spec.t_max, times=times)
        return PointResult.of_result(trainer.result if result is None else result)


def _check_built(trainer: object) -> Trainer:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"build must return a Trainer, got {trainer!r}; the sweep calls its fit.")
    if (store := own_store(trainer)) is not None:
        raise SweepError(
            f"build returned a Trainer with log_dir={str(store.path)!r}. Pass log_dir to "
            "sweep instead, which gives each point a folder in it."
        )
    return trainer


def _refuse_shared_variables(before: dict[str, torch.Tensor], model: Model) -> None:
    with GLOBAL_GENERATORS, plain_torch():
        if changed := changed_answers(before, model):
            raise SweepError(
                f"During a point's fit, {' and '.join(changed)} changed. Points run side by "
                "side, so build must not write to a variable or object that they share. "
                "Make it inside build, or pass the value as an argument."
            )


def _with_own_teachers(config: TrainerConfig, model: Model) -> TrainerConfig:
    """Copy the teachers, which another point's `build` may alter, if the fit still needs them."""
    if not config.callbacks and model.teacher_factor is None:
        return config  # only the model's own copies are read from now on
    # A copy of a teacher with hooks would cut them off from their owners.
    is_called = model.task.custom_teacher is not None
    teacher = config.teacher if is_called else copy.deepcopy(config.teacher)
    return replace(config, teacher=teacher, watch=copy.deepcopy(config.watch))


@contextmanager
def _weights_put_back(teacher: torch.nn.Module) -> Iterator[None]:
    """Undo a teacher's drift afterwards, since the next point may share that teacher."""
    before = [(part, part.clone()) for part in teacher.state_dict().values()]
    try:
        yield
    finally:
        for part, kept in before:
            part.copy_(kept)
