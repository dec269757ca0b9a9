"""Sets up a fit's engine, from the modules or from where the last fit left each replica."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from .._support.seeds import stream_key
from .._support.torch_internals import tree_map_only
from ..dynamics.model import Model
from ..dynamics.span import factorised
from ..dynamics.starting import Carry
from ..engines import selection
from ..engines.base import Engine, EngineStart
from .fit import Fit
from .history import History
from .prediction import Prediction
from .settings import describe_model, fingerprints, rule_in_words
from .stage import Beginning, Options, Stage
from .starts import Starts, first_students


def begin(
    model: Model,
    options: Options,
    starts: Starts,
    previous: Stage | None,
    threads: int,
    beginning: Beginning,
) -> Stage:
    weight, readouts, teacher, _, example, schedule, saved_with = beginning
    if teacher is not None:  # a checkpoint's may differ from the module's by rounding
        model = replace(model, teacher_factor=factorised(teacher)[0])
    replicas, seed = options.replicas, _stream_seed(model, beginning, previous)
    running, key = previous if weight is None else None, (seed, "students", example)
    handover = Carry(
        running.model if running else None,
        keeps_students=running is not None,
        keeps_readouts=readouts is None,
        keeps_teacher=teacher is None,
        readouts=readouts,
        teacher=teacher,
    ).into(model)
    units = [learner.units for learner in model.learners]
    if running is None:
        assert weight is not None
        students, snapshot = first_students(starts, model, weight, replicas, key)
        scalars, exponents = weight.new_empty(1, 0), None
        dead = np.zeros((replicas, len(model.learners)), bool)
        Q = model.inputs.seen(students.weight).square().sum(-1).amax(0)
        largest = np.array([float(own.max()) for own in Q.split(units)])
    else:
        students, snapshot = running.population(replicas).to(model.device), None
        scalars = running.fit.engine.scalars().to(model.device)
        exponents = handover.exponents(running.fit.engine.exponents().to(model.device))
        dead = running.fit.is_dead @ model.depends_on.T  # a pupil may be new
        largest = running.fit.largest_start  # or many short fits would let the bound creep up
    if readouts is not None:
        squares, largest = readouts.square().cpu().numpy(), largest.copy()
        np.fmax.at(largest, model.scalar_owners[model.readouts], squares)

    origin = example - round(schedule.now * model.size)
    rows, scalars = students.handed_over(handover, key), handover.scalars(scalars)
    start = EngineStart(rows, scalars, None, replicas, seed, example, origin, threads, exponents)
    start = replace(start, memory=_memory(model, start, running))
    same_rule = previous is not None and previous.settings[-1]["rule"] == rule_in_words(model)
    was_warned = same_rule and previous is not None and previous.fit.engine.backend == "torch"
    asked = options.engine, options.backend
    name, backend = (y if x == "auto" else x for x, y in zip(asked, saved_with, strict=True))
    engine = selection.start_engine(model, name, backend, start, was_warned)
    earlier_settings = [] if previous is None else previous.settings
    return Stage(
        fit=Fit(engine, schedule, options.test_size, largest, dead),
        index=len(earlier_settings),
        earlier=History() if previous is None else previous.history,
        settings=[*earlier_settings, _settings(engine, options, starts, beginning)],
        beginning=beginning,
        handover=handover,
        first_snapshot=snapshot,
        earlier_paths=[] if running is None else running.paths,
        shows_readout=model.trains_readout or (previous is not None and previous.shows_readout),
        fingerprints=fingerprints(model, starts),
        prediction=Prediction(),
    )


def _stream_seed(model: Model, beginning: Beginning, previous: Stage | None) -> int:
    """A teacher that one trainer has moved must not take the same random steps under another."""
    if beginning.teacher is not None:
        return stream_key(beginning.seed, zlib.crc32(beginning.teacher.cpu().numpy().tobytes()))
    keeps_teacher = previous is not None and model.teacher_factor is not None
    return previous.fit.engine.start.seed if previous and keeps_teacher else beginning.seed


def _memory(model: Model, start: EngineStart, running: Stage | None) -> Any:
    """A rule that is the same object keeps its state; a new one starts afresh."""
    kept, old = Carry(running.model if running else None, keeps_students=True).kept_rules(model), []
    if running is not None and kept:

        def moved(part: Tensor) -> Tensor:  # state that was not on the student's device stays
            return part.to(model.device) if part.device == running.model.device else part

        old = running.model.split_memory(tree_map_only(Tensor, moved, running.fit.engine.memory()))
    needs_weights = model.changes_weights and not kept
    rows = start.rows.weights(start.key) if needs_weights else start.rows.weight[:1]
    rows = rows.expand(start.replicas, -1, -1)
    indices = range(len(model.learners))
    return model.join_memory(
        [old[i] if i in kept else model.initial_memory(i, rows) for i in indices]
    )


def _settings(
    engine: Engine, options: Options, starts: Starts, beginning: Beginning
) -> dict[str, Any]:
    return describe_model(engine.model, engine.start.scalars[0], starts) | {
        "t_start": beginning.schedule.now,
        "t_max": beginning.schedule.t_max,
        "times": len(beginning.schedule.times),
        "replicas": options.replicas,
        "seed": beginning.seed,
        "engine": engine.name,
        "backend": engine.backend,
        "theory": options.theory,
        "test_size": options.test_size,
        "fluctuations": options.fluctuations,
    }
