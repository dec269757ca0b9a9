"""One point's work, as an executor receives it: in this process or in another.

No point may depend on the points before it or beside it. So each `build` runs alone, with seeded
generators, and its trainer gets copies of what another `build` could alter.
"""

import copy
import pickle
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cloudpickle
import torch

from .._support.messages import collected_warnings
from .._support.reproducibility import (
    GLOBAL_GENERATORS,
    fork_safe_lock,
    one_torch_thread,
    plain_torch,
    seeded_globals,
    stream_key,
)
from .._support.version import __version__
from ..dynamics.divergence import DivergenceWarning
from ..dynamics.model import Model
from ..results.folder import Folder
from ..training.config import ResumedTimes, TrainerConfig
from ..training.loop import FitControl
from ..training.signature import Signature
from ..training.store import RunStore
from ..training.trainer import Trainer, checked_model, config_of, controlled, last_run, own_store
from . import old_points
from .point_result import PointResult, SweepError
from .point_signature import callback_signature, changed_answers, has_own_fit, point_signature

# The memory of the students that points have trained, by its address.
_trained: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
# Held during each `build`, and until the end of a fit on a GPU. Another thread that seeds a GPU's
# generator or uses that GPU would spoil the capture of a CUDA graph, and compete for the memory.
BUILD_OR_GPU_FIT = fork_safe_lock()


@dataclass(frozen=True, eq=False)
class SweepSpec:
    """What all points share. Other threads and processes lack the caller's torch defaults."""

    build: Callable[..., Trainer]
    t_max: float
    times: Any
    seed: int
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    device: torch.device = field(default_factory=torch.get_default_device)

    def default_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.device.type == "cpu" else self.device


class FolderFailed(Exception):
    """Carries the error of a full disk past the handling of a point's own errors."""


class _BuiltPoint(NamedTuple):
    trainer: Trainer
    config: TrainerConfig
    model: Model
    signature: Signature
    identity: dict[str, Any]


class PointJob:
    """Builds a point's trainer, and fits it unless only its signature is wanted.

    Pickling sends it with cloudpickle, which takes along what a script or a notebook defines.
    `control` and `place` stay behind.
    """

    def __init__(self, spec: SweepSpec, arguments: dict[str, Any], trains: bool) -> None:
        self._spec, self._arguments, self._trains = spec, arguments, trains
        self.control = FitControl(threads=1, may_show_progress=False)
        self.place: tuple[Folder, str] | None = None  # the sweep's folder, and the point's name
        self.thread: int | None = None  # while it runs in this process
        self.pickled: PickledJob | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = self.pickled or PickledJob((self._spec, self._arguments, self._trains))
        return _arrived, (self.pickled,)

    def run(self) -> PointResult:
        self.thread = threading.get_ident()
        try:
            # One thread also keeps a forked worker out of OpenMP, where it would hang.
            with one_torch_thread(), collected_warnings() as warnings:
                result = self._build_and_fit()
        except SweepError:
            raise
        except Exception as error:
            if (store := self.control.store) is not None and store.write_error is not None:
                raise FolderFailed from store.write_error
            return PointResult.of_error(error)
        finally:
            self.thread = None
        for message, category in warnings:
            if issubclass(category, DivergenceWarning):
                result.failure = message
            else:
                result.warnings.append(message)
        return result

    def _build_and_fit(self) -> PointResult:
        with BUILD_OR_GPU_FIT:
            built = self._build()
            if isinstance(built, PointResult):
                return built
            if built.model.device.type == "cuda":
                return self._fit(built)
        return self._fit(built)

    def _build(self) -> PointResult | _BuiltPoint:
        """Call `build`. Returns the point's result if no fit is left to do."""
        spec, control = self._spec, self.control
        with _seeded(spec.seed):
            if control.cancelled.is_set():
                raise KeyboardInterrupt
            with spec.default_device():
                trainer = _check_built(spec.build(**self._arguments))
            with plain_torch():
                model, config = checked_model(trainer), config_of(trainer)
                signature = point_signature(trainer, model)
            identity = signature.to_json()
            callbacks = {"callbacks": callback_signature(config.callbacks).to_json()}
            if not self._trains:
                factors = old_points.error_factors(model)
                return PointResult(identity=identity | callbacks, error_factors=factors)
            # Callbacks affect the numbers only if they stop the fit.
            control.on_stop = lambda: identity.update(callbacks)
            _refuse_trained_students(config)
            if self.place is not None:
                control.store = RunStore(*self.place, signature)
            if has_own_fit(trainer):
                return replace(self._call_own_fit(trainer, config), identity=identity)
            with plain_torch():
                config = _with_own_teachers(config, model)
        return _BuiltPoint(trainer, config, model, signature, identity)

    def _fit(self, built: _BuiltPoint) -> PointResult:
        spec, control = self._spec, self.control
        trainer, config, model, signature, identity = built
        control.is_model_checked = True
        with controlled(trainer, config, control):
            trainer.fit(spec.t_max, times=spec.times)
        result = PointResult.of_run(last_run(trainer))
        _refuse_shared_variables(signature, model)
        return replace(result, identity=identity)

    def _call_own_fit(self, trainer: Trainer, config: TrainerConfig) -> PointResult:
        """Call a subclass's `fit` right after its `build`, while no other `build` can run.

        Like `build`, it may draw random numbers, and change what points share.
        """
        spec = self._spec
        times = spec.times.given if isinstance(spec.times, ResumedTimes) else spec.times
        with (
            spec.default_device(),
            _weights_put_back(trainer.teacher),
            controlled(trainer, config, self.control),
        ):
            result = trainer.fit(spec.t_max, times=times)
        return PointResult.of_result(trainer.result if result is None else result)


class PickledJob:
    """A job in transit. It is opened inside the call, where an error cannot break a pool."""

    def __init__(self, content: tuple[SweepSpec, dict[str, Any], bool]) -> None:
        self._version = __version__
        self._nonce = uuid.uuid4().hex  # Dask would answer an equal job from its memory
        self.refusal: str | None = None
        try:
            self._content = cloudpickle.dumps(content)
        except Exception as error:  # anything's __reduce__ may raise anything
            self.refusal = (
                f"build, or a value of grid, cannot be sent to the executor's workers ({error}). "
                "Make that object inside build, or use executor=None, which sends nothing."
            )

    def run(self) -> PointResult:
        if self.refusal is not None:
            raise SweepError(self.refusal)
        if self._version != __version__:
            raise SweepError(
                f"A worker has torchonline {__version__}, and the client {self._version}; "
                "install the same version on both."
            )
        try:
            with one_torch_thread(), GLOBAL_GENERATORS:
                spec, arguments, trains = pickle.loads(self._content)
        except Exception as error:
            raise SweepError(
                f"A worker cannot load build, or a value of grid ({error!r}). Install the modules "
                "that it needs on every worker, or define it in the script itself."
            ) from error
        torch.set_default_dtype(spec.dtype)
        return PointJob(spec, arguments, trains).run()


def _arrived(parcel: PickledJob) -> PickledJob:
    return parcel


def run_point(job: PointJob | PickledJob) -> PointResult:
    return job.run()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, also CUDA's if `build` is the first to use it."""
    if seed >= 2**32:  # torch's CPU generator would drop the high bits
        seed = stream_key(seed) % 2**32
    with GLOBAL_GENERATORS:
        had_cuda = torch.cuda.is_initialized()
        try:
            with seeded_globals(seed):
                torch.cuda.manual_seed_all(seed)
                yield
        finally:
            if not had_cuda:  # asking for its state would have started CUDA
                torch.cuda.manual_seed_all(torch.initial_seed())


def _check_built(trainer: object) -> Trainer:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"build must return a Trainer, got {trainer!r}; the sweep calls its fit.")
    if (store := own_store(trainer)) is not None:
        raise SweepError(
            f"build returned a Trainer with log_dir={str(store.path)!r}. Pass log_dir to "
            "sweep instead, which gives each point a folder in it."
        )
    return trainer


def _refuse_trained_students(config: TrainerConfig) -> None:
    for weight in (student.weight for student in config.students.values()):
        if weight.data_ptr() in _trained:
            raise SweepError(
                "build returned a student that another point has trained, so one curve would start "
                "where the other ends. Make the Student inside build, or pass "
                "copy.deepcopy(student)."
            )
        _trained[weight.data_ptr()] = weight.untyped_storage()


def _refuse_shared_variables(signature: Signature, model: Model) -> None:
    with GLOBAL_GENERATORS, plain_torch():
        if changed := changed_answers(signature, model):
            raise SweepError(
                f"During a point's fit, {' and '.join(changed)} changed. Points run side by "
                "side, so build must not write to a variable or object that they share. "
                "Make it inside build, or pass the value as an argument."
            )


def _with_own_teachers(config: TrainerConfig, model: Model) -> TrainerConfig:
    """Copy the teachers, which another point's `build` may alter."""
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
