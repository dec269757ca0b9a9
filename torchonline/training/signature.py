"""The one way to ask whether anything has changed: take two `Signature`s, and `diff` them."""

import dataclasses
import functools
import inspect
import json
import math
import re
import zlib
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._support.files import without_folders
from .._support.reproducibility import fingerprint, same_fingerprint, same_values
from .._support.torch_internals import has_forward_hooks, tree_leaves, tree_map_only
from .._support.version import __version__
from ..dynamics.building import is_unchanged
from ..dynamics.checks.samples import with_own_scalars
from ..dynamics.config import Config
from ..dynamics.example import Example, Update
from ..dynamics.lesson import Lesson, initial_memory
from ..dynamics.measures import sample_overlaps
from ..dynamics.model import Model
from ..dynamics.network import Network
from ..dynamics.observables import observable_answers
from ..dynamics.recording import Recording, numbers_of
from ..dynamics.scoring import error_recordings
from ..dynamics.task import Task
from ..dynamics.variables import student_key
from ..models import Data, Student
from ..models.activations import activate
from ..models.heads import ModuleHead, trainable_parameters
from ..models.inputs import DataInputs
from ..rules.base import ADDED_LATER
from .config import Starts

_TIMES_TRIED = 4096
# These settings are rounded measurements. The teachers' fingerprint covers them, with a tolerance.
_MEASURED = ("teacher.cosine", "teacher.mutual_cosine")
_MODULE_SETTINGS = ("noise_var", "flip_prob", "drift", "spherical", "order", "activation", "head")


@dataclass(frozen=True, eq=False)
class Signature:
    """What a fit depends on, in a form that can be compared. Each entry has a name for messages.

    Attributes:
        settings: plain values, which people read and JSON can hold.
        fingerprints: a few weighted sums of each tensor that is too large for words. They are
            compared with a tolerance for another machine's rounding.
        code: the numbers and torch calls in the user's code. Files of format 1 have None.
        exact: values that must be equal to the bit. They are never stored.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, Tensor] = field(default_factory=dict)
    code: dict[str, Any] | None = None
    exact: dict[str, Any] | None = None

    def diff(self, now: "Signature", ignore: Container[str] = ()) -> dict[str, str]:
        """What has changed since this signature: a sentence for each name, or an empty dict.

        One edit shows in several parts, so only the first part that differs is reported.
        """
        for compare in (_changed_settings, _changed_fingerprints, _changed_code, _changed_values):
            if changes := {name: text for name, text in compare(self, now) if name not in ignore}:
                return changes
        return {}

    def to_json(self) -> dict[str, Any]:
        fingerprints = {name: x.tolist() for name, x in self.fingerprints.items()}
        return {"settings": self.settings, "fingerprints": fingerprints, "rule_numbers": self.code}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Signature":
        fingerprints = {
            name: torch.tensor(x, dtype=torch.float64, device="cpu")
            for name, x in stored["fingerprints"].items()
        }
        return Signature(dict(stored["settings"]), fingerprints, stored.get("rule_numbers"))

    def copied(self) -> "Signature":
        """A signature whose exact tensors no later write can reach."""
        return replace(self, exact=tree_map_only(Tensor, lambda x: x.detach().clone(), self.exact))


_Changes = Iterator[tuple[str, str]]


def _changed_settings(before: Signature, now: Signature) -> _Changes:
    for name in before.settings | now.settings:
        old, new = before.settings.get(name), now.settings.get(name)
        if name not in _MEASURED and _comparable(old) != _comparable(new):
            yield name, f"{name} was {old!r} and is now {new!r}"


def _comparable(setting: Any) -> Any:
    if isinstance(setting, str):  # earlier releases stored folders, and eval() changes nothing
        return without_folders(setting).replace("training=False", "training=True")
    return json.dumps(setting) if isinstance(setting, dict) else setting  # so its order counts


def _changed_fingerprints(before: Signature, now: Signature) -> _Changes:
    """Only the earlier names count, since an earlier release may have taken fewer fingerprints."""
    for name, old in before.fingerprints.items():
        new = now.fingerprints.get(name)
        if new is None or not (same_values(old, new) or same_fingerprint(old, new)):
            yield name, f"{name} differ"


def _changed_code(before: Signature, now: Signature) -> _Changes:
    if before.code and now.code:
        change = _changed_number(before.code, now.code) or _changed_formula(before.code, now.code)
        if change:
            yield "your code", change


def _changed_number(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Another version may write a built-in formula otherwise, so then only the user's counts."""
    for part in ("own", "library") if before["versions"] == now["versions"] else ("own",):
        if len(before[part]) != len(now[part]):
            return f"your code read {len(before[part])} numbers and now reads {len(now[part])}"
        for (old, tolerance), (new, _) in zip(before[part], now[part], strict=True):
            is_near = math.isfinite(old) and abs(old - new) <= tolerance
            if not is_near and repr(old) != repr(new):
                return f"a number that your code reads was {old!r} and is now {new!r}"
    return None


def _changed_formula(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    if "formula" not in before:  # checkpoints of format 2 stored none
        return None
    is_same_torch = before["versions"].split()[-1] == now["versions"].split()[-1]
    for old, new in zip_longest(before["formula"], now["formula"], fillvalue="nothing more"):
        # Another torch may have another name for a call, so then only the arguments count.
        if old != new and (is_same_torch or old.partition("(")[2] != new.partition("(")[2]):
            return f"where your code called {old}, it now calls {new}"
    if before["versions"] == now["versions"] and before["whole formula"] != now["whole formula"]:
        return "your code now makes other calls to torch"
    return None


def _changed_values(before: Signature, now: Signature) -> _Changes:
    if before.exact is not None and now.exact is not None:
        for name in before.exact | now.exact:
            if not _is_same(before.exact.get(name), now.exact.get(name)):
                yield name, f"{name} differ"


def _is_same(before: Any, now: Any) -> bool:
    if isinstance(before, Tensor) and isinstance(now, Tensor):
        return same_values(before, now)
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(_is_same, before, now))
    return type(before) is type(now) and before == now


def model_signature(model: Model, readouts: Tensor, starts: Starts) -> Signature:
    """The signature of a model that begins with these `readouts` and `starts`."""
    fingerprints = model_fingerprints(model)
    exact = {
        "the rules' calls": [lesson.recording.calls for lesson in model.lessons],
        "the kinds of fingerprint": tuple(fingerprints),
    }
    if isinstance(starts, Tensor):
        fingerprints["the starts"] = fingerprint(starts)
    return Signature(_model_settings(model, readouts, starts), fingerprints, _code(model), exact)


def live_signature(model: Model, config: Config) -> Signature:
    """The user's modules, data and functions as they are now. It shares their tensors."""
    exact: dict[str, Any] = {}
    modules: dict[str, nn.Module] = {f"the {student_key(k)}": v for k, v in config.students.items()}
    modules["the teacher"] = config.teacher
    modules |= {f"the watched teacher {name!r}": v for name, v in (config.watch or {}).items()}
    for owner, module in modules.items():
        for path, part in module.named_modules():
            for name in _MODULE_SETTINGS:
                value = getattr(part, name, None)
                words = _comparable(in_words(value))
                exact[f"{owner}'s {f'{path}.{name}'.lstrip('.')}"] = [value, words]
        if module is not model.task.custom_teacher:  # that one is really called, so it may change
            exact[f"{owner}'s hooks"] = has_forward_hooks(module)
            exact |= {f"{owner}'s {name}": x for name, x in module.state_dict().items()}
            exact[f"the layers of {owner}'s head"] = _layers(module)
    for network in model.networks:
        # A function is not copied, so a number that it reads may have changed.
        is_called = network is model.task.teacher and model.task.custom_teacher is not None
        if isinstance(head := network.head, ModuleHead) and not is_called:
            exact[f"the answers of {head.name}"] = head.respond(head.sample_fields, head.start)
    tables = [config.inputs]
    for data in (x for x in (config.inputs, config.teacher) if isinstance(x, Data)):
        tables, exact["the order of the data"] = data.parts, data.order
    for axis in (0, 1):  # sums, since a copy may be too large to keep
        sums = [torch.as_tensor(x.sum(axis)) for x in tables if isinstance(x, Tensor | np.ndarray)]
        exact[f"the inputs (along axis {axis})"] = sums
    if model.observables:
        answers, recordings = _call_observables(model)
        numbers = repr([x.own_numbers for x in recordings])
        exact["a function in observe"] = answers
        exact["a number that a function in observe reads"] = numbers
        exact["the formula of a function in observe"] = [x.whole_formula for x in recordings]
    for name, found in zip(model.errors, _call_errors(model), strict=True):
        exact[f"errors[{name!r}]"] = list(found.calls)
    exact["the rule"] = is_unchanged(model)
    return Signature(exact=exact)


def _layers(module: nn.Module) -> list[Any]:
    """The kinds and settings of the layers of a network's head, and which parameters are frozen."""
    head = getattr(getattr(module, "truth", module), "head", None)
    if not isinstance(head, nn.Module):
        return []
    layers = [_comparable(in_words(layer)) for layer in head.modules()]
    return [layers, isinstance(module, Student) and list(trainable_parameters(head))]


def in_words(value: Any, depth: int = 0) -> str:
    """Like `repr`, but the same in every process: it never holds an address."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return repr(value.tolist()) if np.prod(value.shape) <= 16 else f"array{list(value.shape)}"
    if value is None or isinstance(value, str | int | float | torch.dtype):
        return repr(value)
    if inspect.isroutine(value) or isinstance(value, type):
        return _storable(value.__name__)
    name = type(value).__name__
    if depth > 4:
        return name
    if isinstance(value, functools.partial):
        value, name = [value.func, *value.args, value.keywords], "partial"
    if isinstance(value, list | tuple):
        return f"[{', '.join(in_words(part, depth + 1) for part in value)}]"
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if dataclasses.is_dataclass(value):
        parts = {
            part.name: getattr(value, part.name, None)
            for part in dataclasses.fields(value)
            if part.metadata != ADDED_LATER or getattr(value, part.name) != part.default
        }
    public = (
        f"{k}={in_words(v, depth + 1)}" for k, v in parts.items() if not str(k).startswith("_")
    )
    return _storable(f"{name}({', '.join(public)})")


def _storable(text: str) -> str:
    """Escape lone surrogates, which no file can hold."""
    return text.encode(errors="backslashreplace").decode()


def rule_in_words(model: Model) -> str:
    if not model.names:
        return without_folders(in_words(model.learners[0].rule))
    each = (f"{learner.name!r}: {in_words(learner.rule)}" for learner in model.learners)
    return without_folders(", ".join(each))


def _model_settings(model: Model, readouts: Tensor, starts: Starts) -> dict[str, Any]:
    """The model in plain values. They become part of `result.settings`."""
    task, names = model.task, model.names
    students: dict[str, Any] = {}
    each = readouts.split([learner.student.readout_size for learner in model.learners])
    for learner, readout in zip(model.learners, each, strict=True):
        network = learner.student.with_scalars(readout)
        students |= _network_settings(learner.title, network)
        students[f"{learner.title}.spherical"] = learner.student.spherical
    # These are left out unless they are used, since runs stored by version 0.1 lack them.
    later = {
        "teacher.drift": task.drift,
        "learners": names,
        "learns_from": {
            learner.name: tutors
            for learner in model.learners
            if (tutors := [names[x.tutor] for x in learner.turns if x.tutor is not None])
        },
        "vote": [names[index] for index in model.voters],
        "observe": list(model.observables),
        "errors": list(model.errors),
        "batch_size": model.batch_size > 1 and model.batch_size,
        "inputs.size": task.inputs.has_generated_set and task.inputs.set_size,
        "inputs.test_size": task.inputs.held_out_count,
        "inputs.order": task.inputs.order != "random" and task.inputs.order,
        "starts": "given" if isinstance(starts, Tensor) else starts != "shared" and starts,
    }
    return {
        "rule": rule_in_words(model),
        "in_features": task.size,
        **students,
        **_task_settings(task),
        "inputs": task.inputs.kind,
        "watch": list(task.watched),
        **{
            key: value
            for index, (network, _) in enumerate(task.watched.values())
            for key, value in _network_settings(f"watch[{index}]", network).items()
        },
        "dtype": str(task.inputs.dtype),
        "device": task.device.type,
        **{name: value for name, value in later.items() if value},
    }


def _network_settings(name: str, network: Network) -> dict[str, Any]:
    if isinstance(network.head, ModuleHead):
        own = {f"{name}.head": _head_in_words(network.head.function)}
    else:
        activation = network.activation
        words = activation if isinstance(activation, str) else without_folders(in_words(activation))
        own = {f"{name}.activation": words}
    return {
        f"{name}.units": network.units,
        **own,
        f"{name}.readout": None if network.readout is None else network.readout.tolist(),
        f"{name}.noise_var": network.noise_var,
    }


def _head_in_words(head: Any) -> str:
    words = " ".join(repr(head).split()) if isinstance(head, nn.Module) else in_words(head)
    return _storable(without_folders(re.sub(" at 0x[0-9a-fA-F]+", "", words)))


def _task_settings(task: Task) -> dict[str, Any]:
    if (mixture := task.inputs.mixture) is not None:
        names = ("labels", "priors", "variances")
        return {f"clusters.{name}": getattr(mixture, name).squeeze(-1).tolist() for name in names}
    if task.inputs.labels is not None:
        return {"data.size": task.inputs.set_size, "data.outputs": task.teacher.outputs}
    return {
        **_network_settings("teacher", task.teacher),
        "teacher.flip_prob": task.teacher.flip_prob,
        "teacher.count": task.shown_count,
        "teacher.order": "random" if task.random_order else "cyclic",
        **_mean_cosines(task),
    }


def _mean_cosines(task: Task) -> dict[str, float]:
    if not task.members:
        return {}
    rows = task.span.coordinates if task.inputs.spectrum is None else task.teacher_weights
    rows, count = torch.nn.functional.normalize(rows, dim=1), task.members
    total = rows[task.shown_rows].unflatten(0, (count, -1)).sum(0)
    cosines = {"teacher.cosine": (total * rows[task.truth_rows]).sum(1).mean() / count}
    if count > 1:
        cosines["teacher.mutual_cosine"] = (total.square().sum(1).mean() - count) / (
            count**2 - count
        )
    return {name: round(float(value), 5) for name, value in cosines.items()}


def model_fingerprints(model: Model) -> dict[str, Tensor]:
    """Fingerprints of the fixed weights and inputs, and of what the user's functions answer."""
    task, found = model.task, {"the teachers' weights": model.fixed_rows}
    for learner in model.learners:
        whose = "" if learner.name is None else f" for {learner.title}"
        lessons = learner.lessons
        found[f"the rule's answers{whose}"] = torch.cat([*map(_sample_answers, lessons)])
        if answers := [_answers_over_time(lesson) for lesson in lessons if "t" in lesson.reads]:
            found[f"the rule's answers over time{whose}"] = torch.cat(answers)
    if model.observables:
        found["the observables"] = _call_observables(model)[0]
    networks = model.networks
    if custom := [n.activation for n in networks if callable(n.activation)]:
        fields = torch.linspace(-4.01, 4.02, 200, dtype=torch.float64, device=task.device)
        found["the activations"] = torch.cat([activate(x, fields) for x in custom])
    if heads := [n.head for n in networks if isinstance(n.head, ModuleHead)]:
        found["the heads' answers"] = torch.cat([x.sample_answers.flatten() for x in heads])
    if task.why_not_gaussian:
        white = dataclasses.replace(task.inputs, spectrum=None)  # its axes differ by build
        sample = white.sample(4, torch.Generator(task.device).manual_seed(0))
        found["the inputs"] = sample if (rows := task.inputs.data) is None else rows
        if task.custom_teacher is not None:
            found["the teacher's answers"] = task.custom_labels(sample)
    if isinstance(data := task.inputs, DataInputs):
        parts = {
            "labels": data.labels,
            "test inputs": data.test_data,
            "test labels": data.test_labels,
        }
        found |= {f"the {name}": part for name, part in parts.items() if part is not None}
    marks = {name: fingerprint(value) for name, value in found.items()}
    if (spectrum := task.inputs.spectrum) is not None:
        names = ("the entries of the covariance", "the eigenvalues of the covariance")
        marks |= {name: mark.clone() for name, mark in zip(names, spectrum.marks, strict=True)}
    return marks


def _sample_answers(lesson: Lesson) -> Tensor:
    """The rule's `_answers` to its sample. They are those of its check, where that has them."""
    if lesson.trains_readout or lesson.student.readout is None:
        return _joined(lesson.sample_update)
    return _answers(lesson, lesson.sample, lesson.sample_memory)


def _answers(lesson: Lesson, example: Example, memory: Any) -> Tensor:
    """Everything that the rule now returns for these examples, in one vector."""
    example = example if lesson.trains_readout else with_own_scalars(example, lesson.student)
    return _joined(lesson(example, tree_map_only(Tensor, torch.clone, memory)))


def _joined(update: Update) -> Tensor:
    parts = (torch.as_tensor(part) for part in tree_leaves(update) if part is not None)
    return torch.cat([part.cpu().double().flatten() for part in parts])


def _answers_over_time(lesson: Lesson) -> Tensor:
    """The rule's answers at times a fraction of a percent apart, so that a schedule shows."""
    batch = len(lesson.sample.field)
    parts = (part for name, part in vars(lesson.sample).items() if name != "scalars")
    numbers = sum(part.numel() for part in parts if part is not None)
    repeats = max(1, min(_TIMES_TRIED // batch, 2**22 // numbers))

    def repeated(part: Tensor) -> Tensor:
        return torch.cat([part] * repeats) if part.shape[:1] == (batch,) else part

    signals, memory = tree_map_only(Tensor, repeated, (vars(lesson.sample), lesson.sample_memory))
    t = torch.logspace(-3.01, 7.01, batch * repeats, dtype=torch.float64, device=lesson.device)
    t = t.reshape(-1, *[1] * (signals["t"].ndim - 1)).expand_as(signals["t"])
    # Through tanh, so that large values at one end do not drown the rest.
    return _answers(lesson, Example(**signals | {"t": t}), memory).tanh()


def _call_observables(model: Model) -> tuple[Tensor, list[Recording]]:
    return observable_answers(model.observables, sample_overlaps(model))


def _call_errors(model: Model) -> list[Recording]:
    return error_recordings(model.errors, model.learners[0].student, model.task)


def _code(model: Model) -> dict[str, Any]:
    """Every number and torch call in the rules and the user's other code, as JSON can hold them."""
    own, library, recordings = [], [], []
    for lesson in model.lessons:
        recordings += [lesson.recording, *lesson.sources]
        own += [x for part in (lesson.recording, *lesson.sources) for x in part.own_numbers]
        library += lesson.recording.library_numbers
        own += numbers_of(lesson.initial_state)
        if lesson.memory_shape is not None:
            own += numbers_of(initial_memory(lesson.rule, lesson.sample.field[:1, :, None]))
    for recording in _call_observables(model)[1] if model.observables else ():
        recordings.append(recording)
        own += recording.own_numbers
    for recording in _call_errors(model):
        recordings.append(recording)
        own += recording.own_numbers + recording.library_numbers
    return {
        "own": [list(pair) for pair in own],
        "library": [list(pair) for pair in library],
        "formula": [line for part in recordings for line in part.own_formula],
        "whole formula": zlib.crc32(repr([part.whole_formula for part in recordings]).encode()),
        "versions": f"torchonline {__version__}, torch {torch.__version__}",
    }
