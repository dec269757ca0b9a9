"""What `build` made for a point, so that a resumed sweep can tell whether it still does."""

import uuid
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from .._support.files import without_folders
from .._support.reproducibility import fingerprint
from ..dynamics.building import is_unchanged
from ..dynamics.checks.purity import reachable_values
from ..dynamics.model import Model
from ..dynamics.starting import starting_readouts, starting_teacher
from ..training.callbacks import Callback
from ..training.signature import Signature, model_fingerprints, model_signature
from ..training.trainer import Trainer, config_of

_PLAIN_FIT = Trainer.fit
_OPTIONS = ("replicas", "engine", "backend", "theory", "test_size", "fluctuations")
_NOT_DESCRIBED = ("student", "teacher", "rule", "fit")  # attributes that are compared otherwise
_RULE = "the rule's answers"
_HOOKS = ("on_start", "on_point", "on_end")


def has_own_fit(trainer: Trainer) -> bool:
    """Whether the trainer's `fit` is the user's code, as that of a subclass may be."""
    return getattr(trainer.fit, "__func__", None) is not _PLAIN_FIT


def point_signature(trainer: Trainer, model: Model) -> Signature:
    config = config_of(trainer)
    signature = model_signature(model, starting_readouts(model), config.starts)
    settings = signature.settings | {name: getattr(config, name) for name in _OPTIONS}
    settings["t"] = trainer.t
    settings["examples_seen"] = max(int(x.examples_seen) for x in config.students.values())
    settings["the trainer's seed"] = config.seed
    if has_own_fit(trainer):
        settings |= _fit_settings(trainer)
    weights = {"the student's weights": fingerprint(config.starting_weight())}
    if (teacher := starting_teacher(model)) is not None:
        weights["the drifting teacher's weights"] = fingerprint(teacher)
    return replace(signature, settings=settings, fingerprints=signature.fingerprints | weights)


def _fit_settings(trainer: Trainer) -> dict[str, str]:
    """The numbers and texts in the code of `fit`, in the variables it names, and on the trainer."""
    function = getattr(trainer.fit, "__func__", trainer.fit)
    public = {k: v for k, v in vars(trainer).items() if k[0] != "_" and k not in _NOT_DESCRIBED}
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())
    numbers = [x for x in constants if isinstance(x, int | float)]
    return (
        {"fit": f"{type(trainer).__name__}.fit with the numbers {numbers}"}
        | _plain_values(public, "trainer", in_containers=True)
        | _plain_values(function, "fit")
        | _plain_values(type(trainer), "fit")
    )


def callback_signature(callbacks: Sequence[Callback]) -> Signature:
    """A checksum of the callbacks' code, and of the numbers and texts that they hold or name."""
    found: list[Any] = []
    try:
        for callback in callbacks:
            found.append(_plain_values(callback, "callback", depth=3))
            for part in (*(getattr(callback, name) for name in _HOOKS), *vars(callback).values()):
                if code := getattr(part, "__code__", None):
                    plain = [x for x in code.co_consts if isinstance(x, int | float | str)]
                    found += code.co_code, code.co_names, plain
    except Exception:  # what cannot be read counts as changed
        found.append(uuid.uuid4().hex)
    return Signature({"callbacks": zlib.crc32(ascii(found).encode())})


def _plain_values(
    value: Any, name: str, in_containers: bool = False, depth: int = 0
) -> dict[str, str]:
    """The numbers and texts that `value` reaches. Most lists and dicts are logs, not settings."""
    return {
        path: without_folders(text)
        for path, text in reachable_values(value, name, {}, depth).items()
        if isinstance(text, str) and (in_containers or "[" not in path)
    }


def changed_answers(before: dict[str, Tensor], model: Model) -> list[str]:
    """Which of the user's functions now answer otherwise, because a variable has been written.

    `before` has the `model_fingerprints` from the end of `build`.
    """
    now = Signature({}, model_fingerprints(model), exact={_RULE: is_unchanged(model)})
    return list(Signature({}, before, exact={_RULE: True}).diff(now))
