"""Tries a function that gives one number for each row: an observable or an error function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...rules.signals import RuleError
from .purity import PurityCheck

Arguments = Mapping[str, Tensor]  # each `[batch, ...]`


@dataclass(frozen=True)
class FunctionCheck:
    """Refuses a function that would give a wrong curve, with a `ValueError`."""

    purity: PurityCheck  # whose own error must be `RuleError`
    call: Callable[[Arguments], Any]
    keep_the_batch: str  # the advice for a function that mistakes the axes

    def first_answer(self, given: Arguments, how: str, for_what: str) -> Tensor:
        """The function's answer. For messages, `how` describes the call and `for_what` a shape."""
        purity, who, batch = self.purity, self.purity.who, len(next(iter(given.values())))
        try:
            with purity.refusing_writes(given), purity.watching(given, batch):
                answer = self.call(given)
        except RuleError as error:
            raise ValueError(*error.args) from error
        except Exception as error:  # users' code may raise anything
            hint = f"\n{self.keep_the_batch}" * isinstance(error, RuntimeError | IndexError)
            raise ValueError(f"{who} fails {how}. {type(error).__name__}: {error}{hint}") from error
        if not isinstance(answer, Tensor) or answer.shape != (batch,):
            got = list(answer.shape) if isinstance(answer, Tensor) else type(answer).__name__
            raise ValueError(
                f"{who} must return a tensor of the shape [...], here [{batch}] for {for_what}; "
                f"got {got}. {self.keep_the_batch} For several numbers, use several names."
            )
        if answer.is_complex():
            raise ValueError(f"{who} returns complex numbers; take .real or .abs() of them.")
        return answer.detach()

    def check_other_batches(
        self, given: Arguments, others: Arguments, answer: Tensor, relative: float, absolute: float
    ) -> None:
        """Refuse it unless its `answer` to `given` repeats, also beside the rows of `others`."""
        purity = replace(self.purity, error=ValueError, relative=relative, absolute=absolute)

        def call(parts: Arguments) -> Tensor:
            try:
                return self.call({name: part.clone() for name, part in parts.items()})
            except (RuntimeError, IndexError, ValueError) as error:
                raise ValueError(
                    f"{purity.who} fails on another batch: {error}\n{self.keep_the_batch}"
                ) from error

        purity.check_repeatable(lambda: call(given))
        purity.check_rows_apart(call, given, others, answer, len(answer))
