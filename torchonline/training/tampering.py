"""A fit reads its rule and modules once. A callback that changes them would go unheard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..dynamics.checks import CheckedRule
from .settings import rule_answers

_WEIGHTS_WATCHED = 256


def change_detector(rule: CheckedRule, **modules: Any) -> Callable[[], None]:
    """A function that raises once the rule's answers or a module's weights have changed."""

    def look() -> dict[str, Tensor]:
        seen = {"the rule": rule_answers(rule, rule.sample, rule.sample_state)}
        for name, module in modules.items():
            weight = module.weight.flatten()
            seen[f"the {name}"] = weight[:: 1 + len(weight) // _WEIGHTS_WATCHED].clone()
        return seen

    before = look()

    def check() -> None:
        for name, now in look().items():
            if not torch.allclose(now.to(before[name]), before[name], 1e-9, 0, equal_nan=True):
                raise RuntimeError(
                    f"A callback changed {name}, which a running fit cannot follow. Return True "
                    "from on_point, make the change and call fit again; or let the rule read s.t."
                )

    return check
