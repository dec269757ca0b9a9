"""Chooses the engine and the back end that run a model."""

from .._support.messages import warn
from ..compiler import CannotCompile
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
    # The fused kernel has not yet passed on a real GPU. It comes last, so that only
    # backend="compiled" reaches it.
    "cuda": (TorchOverlap, TorchWeights, FusedOverlap),
}
_ELSEWHERE = (TorchOverlap, TorchWeights)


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
        if chosen.backend == "compiled":
            compilable_program(model)
    except CannotCompile as error:
        return _without_compiling(model, engine, backend, str(error))
    return chosen


def start_engine(
    model: Model, engine: str, backend: str, start: EngineStart, quiet: bool
) -> Engine:
    """Start the fastest engine. If compiling fails, use torch, and warn unless `quiet`."""
    chosen = _fastest(model, engine, backend)
    try:
        return chosen(model, start)
    except Exception as error:  # whatever stops the compiler, torch can still run the model
        if chosen.backend != "compiled" or isinstance(error, MemoryError):
            raise
        is_known = isinstance(error, CannotCompile)
        reason = str(error) if is_known else f"compiling it failed with {error!r}"
        slower = _without_compiling(model, engine, backend, reason)
    if not quiet:
        warn(
            f"{model.name} runs on the much slower torch back end, because {reason}. "
            f"{'Rewrite that part, or pass' if is_known else 'Pass'} backend='torch' to accept it."
        )
    return slower(model, start)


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
