"""What a fit was asked to do: in words for people, and in numbers to tell two fits apart."""

import dataclasses
import functools
import inspect
import math
import zlib
from collections.abc import Container
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support.files import texts_without_folders, without_folders
from .._support.fingerprints import fingerprint
from .._support.torch_internals import tree_leaves, tree_map_only
from .._support.version import __version__
from ..dynamics.checks.samples import with_own_scalars
from ..dynamics.example import Example
from ..dynamics.lesson import Lesson, initial_memory
from ..dynamics.measures import sample_overlaps
from ..dynamics.model import Model
from ..dynamics.network import Network
from ..dynamics.observables import observable_marks
from ..dynamics.recording import Recording, numbers_of
from ..dynamics.task import Task
from ..models.activations import activate
from ..rules.base import ADDED_LATER
from .starts import Starts

_TIMES_TRIED = 4096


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
    """No file can hold a lone surrogate."""
    return text.encode(errors="backslashreplace").decode()


def _network(name: str, network: Network) -> dict[str, Any]:
    activation = network.activation
    words = activation if isinstance(activation, str) else without_folders(in_words(activation))
    return {
        f"{name}.units": network.units,
        f"{name}.activation": words,
        f"{name}.readout": None if network.readout is None else network.readout.tolist(),
        f"{name}.noise_var": network.noise_var,
    }


def rule_in_words(model: Model) -> str:
    if not model.names:
        return without_folders(in_words(model.learners[0].rule))
    each = (f"{learner.name!r}: {in_words(learner.rule)}" for learner in model.learners)
    return without_folders(", ".join(each))


def describe_model(model: Model, scalars: Tensor, starts: Starts) -> dict[str, Any]:
    """Plain values that JSON can hold. `scalars` is the θ that it starts with."""
    task, names = model.task, model.names
    students: dict[str, Any] = {}
    for index, learner in enumerate(model.learners):
        network = learner.student.with_scalars(scalars[model.scalars_of(index)])
        students |= _network(learner.label, network)
        students[f"{learner.label}.spherical"] = learner.student.spherical
    # Only where they are used, since runs that version 0.1 has stored lack them.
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
        "batch_size": model.batch_size > 1 and model.batch_size,
        "starts": "given" if isinstance(starts, Tensor) else starts != "shared" and starts,
    }
    return {
        "rule": rule_in_words(model),
        "in_features": task.size,
        **students,
        **_task(task),
        "inputs": task.inputs.kind,
        "watch": list(task.watched),
        **{
            key: value
            for index, (network, _) in enumerate(task.watched.values())
            for key, value in _network(f"watch[{index}]", network).items()
        },
        "dtype": str(task.inputs.dtype),
        "device": task.device.type,
        **{name: value for name, value in later.items() if value},
    }


def _task(task: Task) -> dict[str, Any]:
    if (mixture := task.inputs.mixture) is not None:
        names = ("labels", "priors", "variances")
        return {f"clusters.{name}": getattr(mixture, name).squeeze(-1).tolist() for name in names}
    return {
        **_network("teacher", task.teacher),
        "teacher.flip_prob": task.teacher.flip_prob,
        "teacher.count": task.shown_count,
        "teacher.order": "random" if task.random_order else "cyclic",
        **_mean_cosines(task),
    }


def changed_settings(
    before: dict[str, Any], now: dict[str, Any], free: Container[str] = ()
) -> list[str]:
    """In words."""
    before = texts_without_folders(before)  # earlier releases stored them
    return [
        f"{name} was {before.get(name)!r} and is now {now.get(name)!r}"
        for name in before | now
        if name not in free and before.get(name) != now.get(name)
    ]


def _mean_cosines(task: Task) -> dict[str, float]:
    if not task.members:
        return {}
    rows = task.span.coordinates if task.inputs.spectrum is None else task.teacher_rows
    rows, count = torch.nn.functional.normalize(rows, dim=1), task.members
    total = rows[task.shown_rows].unflatten(0, (count, -1)).sum(0)
    cosines = {"teacher.cosine": (total * rows[task.truth_rows]).sum(1).mean() / count}
    if count > 1:
        cosines["teacher.mutual_cosine"] = (total.square().sum(1).mean() - count) / (
            count**2 - count
        )
    return {name: round(float(value), 5) for name, value in cosines.items()}


def _answers(lesson: Lesson, example: Example, memory: Any) -> Tensor:
    """All that the rule says now to these signals, in one vector."""
    example = example if lesson.moves_scalars else with_own_scalars(example, lesson.student)
    update = lesson(example, tree_map_only(Tensor, torch.clone, memory))
    parts = (torch.as_tensor(part) for part in tree_leaves(update) if part is not None)
    return torch.cat([part.cpu().double().flatten() for part in parts])


def _answers_over_time(lesson: Lesson) -> Tensor:
    """The sample, repeated at times a fraction of a percent apart, so that a schedule shows."""
    batch = len(lesson.sample.field)
    parts = (part for name, part in vars(lesson.sample).items() if name != "scalars")
    numbers = sum(part.numel() for part in parts if part is not None)
    repeats = max(1, min(_TIMES_TRIED // batch, 2**22 // numbers))

    def repeated(part: Tensor) -> Tensor:
        return torch.cat([part] * repeats) if part.shape[:1] == (batch,) else part

    signals, memory = tree_map_only(Tensor, repeated, (vars(lesson.sample), lesson.sample_memory))
    t = torch.logspace(-3.01, 7.01, batch * repeats, dtype=torch.float64, device=lesson.device)
    # Through tanh, so that large values at one end do not drown the rest.
    return _answers(lesson, Example(**signals | {"t": t[:, None]}), memory).tanh()


def _observable_marks(model: Model) -> tuple[Tensor, list[Recording]]:
    return observable_marks(model.observables, sample_overlaps(model))


def rule_numbers(model: Model) -> dict[str, Any]:
    """Every number and torch call in the rules and the user's other code, as JSON can hold them."""
    own, library, recordings = [], [], []
    for lesson in model.lessons:
        recordings += [lesson.recording, *lesson.sources]
        own += [x for part in (lesson.recording, *lesson.sources) for x in part.own_numbers]
        library += lesson.recording.library_numbers
        if lesson.memory_shape is not None:
            own += numbers_of(initial_memory(lesson.rule, lesson.sample.field[:1, :, None]))
    for recording in _observable_marks(model)[1] if model.observables else ():
        recordings.append(recording)
        own += recording.own_numbers
    return {
        "own": [list(pair) for pair in own],
        "library": [list(pair) for pair in library],
        "formula": [line for part in recordings for line in part.own_formula],
        "whole formula": zlib.crc32(repr([part.whole_formula for part in recordings]).encode()),
        "versions": f"torchonline {__version__}, torch {torch.__version__}",
    }


def changed_number(before: dict[str, Any] | None, now: dict[str, Any]) -> str | None:
    """The difference between two `rule_numbers`, in words. Format 1 stored none.

    Another version of torchonline or torch may write a formula otherwise, so across versions only
    the user's own numbers and calls count.
    """
    if before is None:
        return None
    for part in ("own", "library") if before["versions"] == now["versions"] else ("own",):
        if len(before[part]) != len(now[part]):
            return f"your code read {len(before[part])} numbers and now reads {len(now[part])}"
        for (old, tolerance), (new, _) in zip(before[part], now[part], strict=True):
            is_near = math.isfinite(old) and abs(old - new) <= tolerance
            if not is_near and repr(old) != repr(new):
                return f"a number that your code reads was {old!r} and is now {new!r}"
    return _changed_formula(before, now) if "formula" in before else None  # format 2 stored none


def _changed_formula(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    is_same_torch = before["versions"].split()[-1] == now["versions"].split()[-1]
    for old, new in zip_longest(before["formula"], now["formula"], fillvalue="nothing more"):
        # Another torch may have another name for a call, so then only the arguments count.
        if old != new and (is_same_torch or old.partition("(")[2] != new.partition("(")[2]):
            return f"where your code called {old}, it now calls {new}"
    if before["versions"] == now["versions"] and before["whole formula"] != now["whole formula"]:
        return "your code now makes other calls to torch"
    return None


def fingerprints(model: Model, starts: Starts = "shared") -> dict[str, Tensor]:
    """What words leave out, under the name to use when it differs."""
    task, found = model.task, {"the teachers' weights": model.fixed_rows}
    for learner in model.learners:
        whose = "" if learner.name is None else f" for {learner.label}"
        lessons = learner.lessons
        answers = [_answers(lesson, lesson.sample, lesson.sample_memory) for lesson in lessons]
        found[f"the rule's answers{whose}"] = torch.cat(answers)
        if answers := [_answers_over_time(lesson) for lesson in lessons if "t" in lesson.reads]:
            found[f"the rule's answers over time{whose}"] = torch.cat(answers)
    if model.observables:
        found["the observables"] = _observable_marks(model)[0]
    if isinstance(starts, Tensor):
        found["the starts"] = starts
    networks = [learner.student for learner in model.learners]
    networks += [task.teacher, *(pair[0] for pair in task.watched.values())]
    fields = torch.linspace(-4.01, 4.02, 200, dtype=torch.float64, device=task.device)
    if custom := [activate(n.activation, fields) for n in networks if callable(n.activation)]:
        found["the activations"] = torch.cat(custom)
    if task.why_not_gaussian:
        white = dataclasses.replace(task.inputs, spectrum=None)  # whose axes differ by build
        sample = white.sample(4, torch.Generator(task.device).manual_seed(0))
        found["the inputs"] = sample if task.inputs.data is None else task.inputs.data
        if task.custom_teacher is not None:
            found["the teacher's answers"] = task.custom_labels(sample)
    marks = {name: fingerprint(value) for name, value in found.items()}
    if (spectrum := task.inputs.spectrum) is not None:
        names = ("the entries of the covariance", "the eigenvalues of the covariance")
        marks |= {name: mark.clone() for name, mark in zip(names, spectrum.marks, strict=True)}
    return marks
