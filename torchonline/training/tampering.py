"""A fit reads its rule and modules once. A callback that changes them would go unheard."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._support.fingerprints import same_values
from .._support.torch_internals import has_forward_hooks
from ..dynamics.building import is_unchanged
from ..dynamics.config import Config
from ..dynamics.measures import sample_overlaps
from ..dynamics.model import Model
from ..dynamics.observables import observable_marks
from ..dynamics.variables import student_key
from .preparation import Setup
from .settings import in_words

_SETTINGS = ("noise_var", "flip_prob", "drift", "spherical", "order", "activation")


def change_detector(model: Model, setup: Setup, trainer: Any) -> Callable[[], None]:
    """A function that raises once anything that the fit has read is no longer as it was."""
    if not setup.options.callbacks:
        return lambda: None
    before = {name: _kept(value) for name, value in _watched(model, setup.given, trainer)}

    def check() -> None:
        now = dict(_watched(model, setup.given, trainer))
        changed = [name for name in before | now if not _same(before.get(name), now.get(name))]
        if changed or not is_unchanged(model):
            raise RuntimeError(
                f"A callback changed {changed[0] if changed else 'the rule'}, which a running fit "
                "cannot follow. Return True from on_point, make the change and call fit again; or "
                "let the rule read s.t."
            )

    return check


def _watched(model: Model, given: Config, trainer: Any) -> Iterator[tuple[str, Any]]:
    for name in ("student", "teacher", "rule"):
        yield f"the {name} of the trainer", _identities(getattr(trainer, name))
    modules: dict[str, nn.Module] = {f"the {student_key(k)}": v for k, v in given.students.items()}
    modules["the teacher"] = given.teacher
    modules |= {f"the watched teacher {name!r}": v for name, v in (given.watch or {}).items()}
    for owner, module in modules.items():
        for path, part in module.named_modules():
            for name in _SETTINGS:
                value = getattr(part, name, None)
                words = in_words(value).replace("training=False", "training=True")  # eval() is free
                yield f"{owner}'s {f'{path}.{name}'.lstrip('.')}", (value, words)
        if module is not model.task.custom_teacher:  # that one is called, and so free to move
            yield f"{owner}'s hooks", has_forward_hooks(module)
            for name, tensor in module.state_dict().items():
                yield f"{owner}'s {name}", tensor
    if isinstance(data := given.inputs, Tensor | np.ndarray):
        for axis in (0, 1):  # sums, since a copy may be too large to keep
            yield f"the inputs (along axis {axis})", torch.as_tensor(data.sum(axis))
    if model.observables:
        answers, recordings = observable_marks(model.observables, sample_overlaps(model))
        yield "a function in observe", answers
        yield "a number that a function in observe reads", repr([x.own_numbers for x in recordings])
        yield "the formula of a function in observe", [x.whole_formula for x in recordings]


def _identities(value: Any) -> list[Any]:
    pairs = value.items() if isinstance(value, Mapping | nn.ModuleDict) else [(None, value)]
    return [(name, id(part)) for name, part in pairs]


def _kept(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _same(before: Any, now: Any) -> bool:
    if isinstance(before, Tensor) and isinstance(now, Tensor):
        return same_values(before, now)
    return type(before) is type(now) and before == now
