"""A rule that has passed its checks on a problem."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._support.torch_internals import tree_leaves, tree_map_only
from ...rules import StatefulRule, WeightRule
from ...rules.base import AnyRule
from ...rules.signals import RuleError
from ..law import Dealer, Draw, Example, Update, ask, build_signals
from ..problem import Problem

_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod")}


class MatchSignals(TorchFunctionMode):
    """Brings a rule's constants to the signals' dtype and device, where torch would refuse them."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._like = like

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name == "__setitem__" and isinstance(args[2], Tensor):
            return func(*args[:2], args[2].to(args[0]))
        leaves = tree_leaves((args, kwargs))
        meets_signal = any(isinstance(v, Tensor) and v.dtype == self._like.dtype for v in leaves)
        is_in_place = name.endswith("_") and not name.endswith("__")
        written = args[0] if is_in_place or name in _AUGMENTED else kwargs.get("out")

        def matched(value: Tensor) -> Tensor:
            widens = meets_signal and value.is_floating_point() and value is not written
            return value.to(self._like) if widens else value.to(self._like.device)

        args, kwargs = tree_map_only(Tensor, matched, (args, kwargs))
        result = func(*args, **kwargs)
        if self._like.device.type == "cpu":
            return result
        # What the rule makes goes there at once, or writing into it would change only a copy.
        return tree_map_only(Tensor, lambda value: value.to(self._like.device), result)


@dataclass(frozen=True, eq=False)
class CheckedRule:
    """All that engines and theory know of a rule."""

    problem: Problem
    rule: AnyRule
    draws: tuple[Draw, ...]  # the columns of Example.normals and Example.uniforms, noise included
    reads: frozenset[str]  # the signals that the rule reads; R_J brings Q and R with it
    shrinks: bool
    needs_matching: bool  # whether it has to run under MatchSignals
    sample: Example  # varied signals, with a batch size unlike any other axis
    sample_state: Any
    sample_update: Update  # the rule's answer to them

    @property
    def normals(self) -> int:
        return sum(draw.width for draw in self.draws if draw.law == "normal")

    @property
    def uniforms(self) -> int:
        return sum(draw.width for draw in self.draws if draw.law == "uniform")

    def __call__(self, example: Example, state: Any = None) -> Update:
        """The rule's answer, with `change` in the fields' dtype. `example` has one batch axis."""
        signals = build_signals(self.problem, example, Dealer(example))
        with MatchSignals(example.field) if self.needs_matching else nullcontext():
            change, shrinkage, state = ask(self.rule, example, signals, state)
        return Update(change.to(example.field.dtype), shrinkage, state)


def initial_state(rule: AnyRule, weight: Tensor) -> Any:
    """The rule's state for a batch of students, `weight`: `[batch, units, N]`."""
    if isinstance(rule, WeightRule):
        return rule.initial_state(weight.clone())
    if not isinstance(rule, StatefulRule):
        return None
    state = rule.initial_state(weight.shape[1])
    if not isinstance(state, Tensor | int | float):
        raise RuleError(
            f"The rule's initial_state must return one tensor, got {type(state).__name__}; "
            "join its parts with torch.stack or torch.cat."
        )
    state = torch.atleast_1d(torch.as_tensor(state).detach())
    return state.to(weight.device, torch.float64).expand(len(weight), *state.shape).clone()
