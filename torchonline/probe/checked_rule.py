"""A rule that has passed its checks on a problem."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..example import Dealer, Draw, Example, Update, ask, build_signals
from ..problem import Problem
from ..rules import StatefulRule, WeightRule
from ..rules.base import AnyRule


class MatchSignals(TorchFunctionMode):
    """Brings a rule's constants to the signals' dtype and device, where torch would refuse them."""

    _PRODUCTS = frozenset(
        ("matmul", "__matmul__", "__rmatmul__", "mm", "mv", "bmm", "linear", "einsum", "tensordot")
    ) | {"inner", "dot", "linalg_vecdot", "linalg_matmul", "lerp"}

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._like = like

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in self._PRODUCTS:
            args = tree_map_only(Tensor, lambda value: value.to(self._like), args)
        elif name == "__setitem__" and isinstance(args[2], Tensor):
            args = (*args[:2], args[2].to(args[0]))
        elif self._like.device.type != "cpu":
            args, kwargs = tree_map_only(Tensor, lambda v: v.to(self._like.device), (args, kwargs))
            result = func(*args, **(kwargs or {}))
            # What the rule makes goes there at once, or writing into it would change only a copy.
            return tree_map_only(Tensor, lambda v: v.to(self._like.device), result)
        return func(*args, **(kwargs or {}))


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
    state = torch.atleast_1d(torch.as_tensor(rule.initial_state(weight.shape[1])).detach())
    return state.to(weight.device, torch.float64).expand(len(weight), *state.shape).clone()
