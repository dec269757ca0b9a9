"""Which engine runs a problem."""

from .._support.messages import warn
from ..compiler import CannotLower
from ..dynamics.checks import CheckedRule
from .base import Engine, Start
from .compiled.cuda.overlap import FusedOverlap
from .compiled.overlap import CompiledOverlap
from .compiled.team import why_not_compiled
from .compiled.weights import CompiledWeights
from .eager.overlap import TorchOverlap
from .eager.weights import TorchWeights

ENGINES = ("auto", "overlap", "weights")
BACKENDS = ("auto", "compiled", "torch")

_FASTEST_FIRST: dict[str, tuple[type[Engine], ...]] = {
    "cpu": (CompiledOverlap, CompiledWeights, TorchOverlap, TorchWeights),
    # The fused kernel has not yet passed on a real GPU. TorchOverlap runs all that it runs, so in
    # this place only backend="compiled" reaches it.
    "cuda": (TorchOverlap, TorchWeights, FusedOverlap),
}
_ELSEWHERE = (TorchOverlap, TorchWeights, CompiledWeights)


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


def choose(rule: CheckedRule, engine: str, backend: str) -> type[Engine]:
    """The fastest engine that the choices allow. Raises, with the reason, where none can run."""
    reason = f"the {engine} engine is not compiled for {rule.problem.device}"
    for candidate in _FASTEST_FIRST.get(rule.problem.device.type, _ELSEWHERE):
        if engine in ("auto", candidate.name) and backend in ("auto", candidate.backend):
            if (why_not := candidate.unsupported(rule)) is None:
                return candidate
            reason = why_not
    raise CannotRun(engine, backend, reason)


def start_engine(rule: CheckedRule, engine: str, backend: str, start: Start, quiet: bool) -> Engine:
    """The chosen engine. Unless `quiet`, it says so where the rule alone makes it a slow one."""
    chosen, reason = choose(rule, engine, backend), None
    try:
        started = chosen(rule, start)
    except CannotLower as error:  # compiled code is compared with PyTorch only once it exists
        if backend != "auto":
            raise CannotRun(engine, backend, str(error)) from None
        started, reason = choose(rule, engine, "torch")(rule, start), str(error)
    if backend == "auto" and started.backend == "torch" and not quiet:
        is_the_cause = CompiledWeights.why_not_for_problem(rule) is None
        if is_the_cause and (reason := reason or why_not_compiled(rule)):
            warn(
                f"{type(rule.rule).__name__} runs on the much slower torch back end, because "
                f"{reason}. Rewrite that part, or pass backend='torch' to accept it."
            )
    return started
