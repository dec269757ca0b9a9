"""Chooses the engine and the back end that run a model."""

from .._support import arguments
from .._support.messages import warn
from ..compiler import CannotCompile, cuda
from ..dynamics.model import Model
from .base import Engine, EngineStart
from .compiled.cuda import FusedOverlap
from .compiled.overlap import CompiledOverlap
from .compiled.spec import compilable_program
from .compiled.weights import CompiledWeights
from .eager.overlap import TorchOverlap
from .eager.weights import TorchWeights

ENGINES = ("auto", "overlap", "weights")
BACKENDS = ("auto", "compiled", "torch")

_FASTEST_FIRST: dict[str, tuple[type[Engine], ...]] = {
    "cpu": (CompiledOverlap, CompiledWeights, TorchOverlap, TorchWeights),
    "cuda": (FusedOverlap, TorchOverlap, TorchWeights),
}
_ELSEWHERE = (TorchOverlap, TorchWeights)
_MOST_OPERATIONS = 10_000  # of a program, each on whole tensors; so many take 5 to 30 s to compile
# Below these sizes, one CPU core with compiled code is estimated to be several times as fast as a
# GPU. They count replicas for the overlap engine, and weights over all replicas otherwise.
_TOO_FEW_FOR_A_GPU: dict[type[Engine], int] = {
    FusedOverlap: 64,
    TorchOverlap: 256,
    TorchWeights: 10_000,
}


class CannotRun(ValueError):
    """An explicit choice of engine or back end is not valid."""

    def __init__(self, engine: str, backend: str, reason: str) -> None:
        super().__init__(engine, backend, reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"engine={self.args[0]!r} with backend={self.args[1]!r} cannot run this: "
            f"{self.reason}. Leave both at 'auto' for the fastest pair that can."
        )


def choose(model: Model, engine: str, backend: str) -> type[Engine]:
    """The fastest engine that the choices allow. Raises, with the reason, where none can run."""
    chosen = _fastest(model, engine, backend)
    try:
        _check_compilable(chosen, model, backend)
    except CannotCompile as error:
        return _without_compiling(model, engine, backend, str(error))
    return chosen


def start_engine(
    model: Model, engine: str, backend: str, start: EngineStart, has_warned: bool, is_first: bool
) -> Engine:
    """Start the fastest engine, or one of torch if compiling fails.

    One warning names that failure unless an earlier fit `has_warned`. In a trainer's first fit, it
    also says if the CPU would be faster than the GPU.
    """
    chosen, started, notes = _fastest(model, engine, backend), None, []
    try:
        _check_compilable(chosen, model, backend)
        started = chosen(model, start)
    except Exception as error:  # whatever stops the compiler, torch can still run the model
        if chosen.backend != "compiled" or isinstance(error, MemoryError):
            raise
        is_known = isinstance(error, CannotCompile)
        is_rules_fault = is_known and not isinstance(error, cuda.CannotUseDevice)
        reason = str(error) if is_known else f"compiling it failed with {error!r}"
        chosen = _without_compiling(model, engine, backend, reason)
        if not has_warned:
            notes.append(
                f"{model.name} runs on the much slower torch back end, because {reason}. "
                f"{'Rewrite that part, or pass' if is_rules_fault else 'Pass'} backend='torch' to "
                "accept it."
            )
    if started is None:
        what = f"A run with replicas={start.replicas:,} on the torch back end"
        needed = chosen.bytes_needed(model, start.replicas)
        arguments.fits_in_memory(what, needed, model.device, "lower replicas")
    if is_first and backend == "auto" and _is_faster_on_cpu(chosen, model, start.replicas):
        counted = "replicas" if chosen.name == "overlap" else "weights in all replicas"
        notes.append(
            f"This run should be faster on the CPU: with fewer than {_TOO_FEW_FOR_A_GPU[chosen]:,} "
            f"{counted}, a GPU is mostly idle. Move the modules to 'cpu', raise replicas, or pass "
            f"backend={chosen.backend!r} to stay."
        )
    if notes:
        warn(" ".join(notes))
    return started or chosen(model, start)


def _check_compilable(chosen: type[Engine], model: Model, backend: str) -> None:
    """Raise `CannotCompile` for whatever can be known before a compiled engine is started."""
    size = len(compilable_program(model).instructions) if chosen.backend == "compiled" else 0
    if size > _MOST_OPERATIONS and backend == "auto":
        raise CannotCompile(
            f"it has {size:,} operations, and more than {_MOST_OPERATIONS:,} take so long to "
            "compile that only backend='compiled' does it"
        )
    if chosen is FusedOverlap and (reason := cuda.why_not_installed()):
        raise cuda.CannotUseDevice(reason)


def _is_faster_on_cpu(chosen: type[Engine], model: Model, replicas: int) -> bool:
    """Whether the model is on a GPU with little to do, and has a compiled engine on the CPU."""
    size = replicas * (1 if chosen.name == "overlap" else model.rows * model.size)
    if model.device.type != "cuda" or size >= _TOO_FEW_FOR_A_GPU[chosen]:
        return False
    if (CompiledOverlap if chosen.name == "overlap" else CompiledWeights).unsupported(model):
        return False
    try:
        compilable_program(model)
    except CannotCompile:
        return False
    return True


def _fastest(model: Model, engine: str, backend: str) -> type[Engine]:
    reason = f"the {engine} engine is not compiled for {model.device}"
    for candidate in _FASTEST_FIRST.get(model.device.type, _ELSEWHERE):
        if engine in ("auto", candidate.name) and backend in ("auto", candidate.backend):
            if (why_not := candidate.unsupported(model)) is None:
                return candidate
            reason = why_not
    raise CannotRun(engine, backend, reason)


def _without_compiling(model: Model, engine: str, backend: str, reason: str) -> type[Engine]:
    if backend != "auto":
        raise CannotRun(engine, backend, reason)
    return _fastest(model, engine, "torch")
