"""What a rule may know about one example."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch import Tensor


class RuleError(ValueError):
    """A rule breaks the contract, so that any curve from it would be wrong."""


class Signals:
    """The signals of one example. The library builds it; a rule only reads it.

    Signals are float64. Leading axes are a batch, so work on the last axis alone. That axis counts
    the student's units, unless a signal says otherwise. Each signal is computed when it is first
    read, and is then the same tensor for the rest of the example.

    An oracle is a signal that a real learner could not know. Under a covariance Σ, `Q`, `Q_matrix`
    and `R` are the fields' covariances, such as W Σ Wᵀ.

    Attributes:
        field: w·x for each student unit, without noise.
        hidden: each student unit's activation, without noise. A student with a head has none.
        readout: the student's readout v, or its head's trainable parameters, as they are now.
        output: the student's answer with its noise, `[..., outputs]`.
        target: the label shown with its noise, `[..., outputs]`.
        slope: the derivative of the output by each field; 0 for sign units. A head with several
            outputs has none.
        backward: a function. For an `error` with the shape of `output`, `s.backward(error)` is the
            pair (errorᵀ ∂output/∂field, errorᵀ ∂output/∂readout).
        t: the time, with a last axis of 1.
        Q: each unit's squared length.
        Q_matrix: the overlaps of all pairs of the student's units, `[..., units, units]`.
        state: the rule's slow variables as they are now, `[..., variables]`.
        N: the number of inputs, as an int.
        R: each unit's overlap with its unit of the true teacher, which must have as many units
            (an oracle).
        R_J: the cosine of that, and 0 for a zero student (an oracle).
        teacher_field: the fields of the teacher that labels this example, without noise,
            `[..., teacher units]` (an oracle).
    """

    field: Tensor
    hidden: Tensor
    readout: Tensor
    output: Tensor
    target: Tensor
    slope: Tensor
    backward: Callable[[Tensor], tuple[Tensor, Tensor]]
    t: Tensor
    Q: Tensor
    Q_matrix: Tensor
    state: Tensor
    N: int
    R: Tensor
    R_J: Tensor
    teacher_field: Tensor

    def __init__(
        self,
        sources: Mapping[str, Callable[["Signals"], Any]],
        draw: Callable[[str, int, str | None], Tensor],
        respond: Callable[[Tensor], Tensor],
    ) -> None:
        vars(self).update(_sources=sources, _draw=draw, _respond=respond, _kept=[])

    def randn(self, width: int, name: str | None = None) -> Tensor:
        """Standard normals, `[..., width]`.

        Each call gives fresh ones, but within one example all calls with one `name` give the same.
        """
        return self._draw("normal", width, name)

    def rand(self, width: int, name: str | None = None) -> Tensor:
        """Uniforms between 0 and 1, `[..., width]`. `name` is as for `randn`."""
        return self._draw("uniform", width, name)

    def respond(self, field: Tensor) -> Tensor:
        """The student's noise-free answer to other fields, `[..., outputs]`."""
        return self._respond(field)

    def _once_for(self, owner: object, compute: Callable[[], Tensor]) -> Tensor:
        """`compute()`, which is called only once in this example for each `owner`."""
        for earlier, value in self._kept:
            if earlier is owner:
                return value
        self._kept.append((owner, value := compute()))
        return value

    def __getattr__(self, name: str) -> Any:
        sources = vars(self).get("_sources", {})
        if name not in sources:
            raise AttributeError(f"There is no signal {name!r}; there are {', '.join(sources)}.")
        value = vars(self)[name] = sources[name](self)
        return value

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise RuleError(
            f"The rule changes its signals by assigning to s.{name}. "
            f"Keep the new value in a variable of your own: `value = s.{name} * 2`."
        )
