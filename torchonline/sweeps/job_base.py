"""What the jobs of a sweep and of a scan share: their seed, their errors and how they are sent."""

import pickle
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import cloudpickle
import torch

from .._support.messages import collected_warnings, without_progress_bars
from .._support.reproducibility import (
    GLOBAL_GENERATORS,
    fork_safe_lock,
    one_torch_thread,
    seeded_globals,
    stream_key,
)
from .._support.version import __version__
from ..dynamics.config import Config
from ..dynamics.divergence import DivergenceWarning
from ..dynamics.model import Model
from ..models.heads import trainable_parameters
from ..results.folder import Folder
from ..training.loop import FitControl
from .point_result import PointResult, SweepError
from .turns import Turns

# Held during each `build`, and until the end of a fit on a GPU. Another thread that seeds a GPU's
# generator or uses that GPU would spoil the capture of a CUDA graph, and compete for the memory.
BUILD_OR_GPU_FIT = fork_safe_lock()

# The memory of the tensors that points have trained, by its address.
_trained: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False, kw_only=True)
class JobSpec:
    """What all points share. Other threads and processes lack the caller's torch defaults."""

    function: Callable[..., Any]  # the user's, which takes a point's arguments
    seed: int
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    device: torch.device = field(default_factory=torch.get_default_device)

    def default_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.device.type == "cpu" else self.device


class FolderFailed(Exception):
    """Carries the error of a full disk past the handling of a point's own errors."""


class Job(ABC):
    """One point's work, as an executor receives it: in this process or in another.

    Pickling sends it with cloudpickle, which takes along what a script or a notebook defines.
    `control`, `place` and `turns` stay behind.
    """

    function_name: ClassVar[str]  # what messages call the user's function

    def __init__(self, spec: JobSpec, arguments: dict[str, Any]) -> None:
        self.spec, self.arguments = spec, arguments
        self.control = FitControl(threads=1)
        self.place: tuple[Folder, str] | None = None  # the sweep's folder, and the point's name
        self.turns = Turns()  # the sweep's, where points run on its own threads
        self.thread: int | None = None  # while it runs in this process
        self.pickled: PickledJob | None = None
        self._claimed: set[int] = set()  # the addresses in `_trained` that are this point's

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = self.pickled or PickledJob(self)
        return _arrived, (self.pickled,)

    @abstractmethod
    def work(self) -> PointResult: ...

    def run(self) -> PointResult:
        """Do the `work`. Its error and its warnings become part of the result."""
        self.thread = threading.get_ident()
        try:
            self.turns.take()
            # One thread also keeps a forked worker out of OpenMP, where it would hang.
            with one_torch_thread(), collected_warnings() as warnings, without_progress_bars():
                result = self.work()
        except SweepError:
            raise
        except Exception as error:
            if (store := self.control.store) is not None and store.write_error is not None:
                raise FolderFailed from store.write_error
            return PointResult.of_error(error)
        finally:
            self.thread = None
            self.turns.give()
        for message, category in warnings:
            if issubclass(category, DivergenceWarning):
                result.failure = message
            else:
                result.warnings.append(message)
        return result

    def call_function(self) -> Any:
        """The user's function at this point. Call it under `seeded`."""
        if self.control.cancelled.is_set():
            raise KeyboardInterrupt
        with self.spec.default_device():
            return self.spec.function(**self.arguments)

    def claim_students(self, config: Config, model: Model) -> None:
        """Refuse students, and their trained heads, that another point has trained."""
        for student, learner in zip(config.students.values(), model.learners, strict=True):
            self.claim("Student", student.weight)
            head = trainable_parameters(student.head if learner.trains_readout else None)
            for parameter in head.values():
                self.claim("head", parameter)

    def claim(self, what: str, tensor: torch.Tensor) -> None:
        """Note that this point's fit will change the tensor, and refuse it if another's has."""
        address, name = tensor.data_ptr(), self.function_name
        if address in _trained and address not in self._claimed:
            raise SweepError(
                f"{name} uses a {what.lower()} that another point's fit has changed, so one curve "
                f"would start where the other ends. Make the {what} inside {name}, or pass "
                f"copy.deepcopy({what.lower()})."
            )
        self._claimed.add(address)
        _trained[address] = tensor.untyped_storage()


class PickledJob:
    """A job in transit. It is opened inside the call, where an error cannot break a pool."""

    def __init__(self, job: Job) -> None:
        self._version, self._function_name = __version__, job.function_name
        self._nonce = uuid.uuid4().hex  # Dask would answer an equal job from its memory
        self.refusal: str | None = None
        try:
            self._content = cloudpickle.dumps((type(job), job.spec, job.arguments))
        except Exception as error:  # anything's __reduce__ may raise anything
            self.refusal = (
                f"{job.function_name}, or a value of grid, cannot be sent to the executor's "
                f"workers ({error}). Make that object inside {job.function_name}, or use "
                "executor=None, which sends nothing."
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
                kind, spec, arguments = pickle.loads(self._content)
        except Exception as error:
            raise SweepError(
                f"A worker cannot load {self._function_name}, or a value of grid ({error!r}). "
                "Install the modules that it needs on every worker, or define it in the script "
                "itself."
            ) from error
        torch.set_default_dtype(spec.dtype)
        return kind(spec, arguments).run()


def _arrived(parcel: PickledJob) -> PickledJob:
    return parcel


def run_point(job: Job | PickledJob) -> PointResult:
    return job.run()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, also CUDA's if the user's code is first to use it."""
    if seed >= 2**32:  # torch's CPU generator would drop the high bits
        seed = stream_key(seed) % 2**32
    with BUILD_OR_GPU_FIT, GLOBAL_GENERATORS:
        # Until CUDA has started, each seeding of it formats a traceback, which is slow.
        may_start_cuda = torch.backends.cuda.is_built() and not torch.cuda.is_initialized()
        try:
            with seeded_globals(seed):
                if may_start_cuda:
                    torch.cuda.manual_seed_all(seed)
                yield
        finally:
            if may_start_cuda:  # asking for its state would have started CUDA
                torch.cuda.manual_seed_all(torch.initial_seed())
