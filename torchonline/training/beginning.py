"""Sets up a fit's engine, from the modules or from where the last fit left each replica."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from .._support.seeds import stream_key
from .._support.torch_internals import tree_map_only
from ..dynamics.process import Process
from ..dynamics.span import factorised
from ..dynamics.starting import hand_over, same_rules
from ..engines import selection
from ..engines.base import Engine, Start
from .fit import Fit
from .history import History
from .prediction import Prediction
from .settings import describe_process, fingerprints, rule_in_words
from .stage import Beginning, Options, Stage
from .starts import Starts, first_students


def begin(
    process: Process,
    options: Options,
    starts: Starts,
    previous: Stage | None,
    threads: int,
    beginning: Beginning,
) -> Stage:
    weight, readouts, teacher, _, example, schedule, saved_with = beginning
    if teacher is not None:  # a checkpoint's may differ from the module's by rounding
        process = replace(process, teacher_factor=factorised(teacher)[0])
    replicas, seed = options.replicas, _stream_seed(process, beginning, previous)
    running, key = previous if weight is None else None, (seed, "students", example)
    handover = hand_over(process, running.process if running else None, teacher, readouts)
    units = [learner.units for learner in process.learners]
    if running is None:
        assert weight is not None
        students, snapshot = first_students(starts, process, weight, replicas, key)
        scalars, exponents = weight.new_empty(1, 0), None
        dead = np.zeros((replicas, len(process.learners)), bool)
        Q = process.inputs.seen(students.weight).square().sum(-1).amax(0)
        largest = np.array([float(own.max()) for own in Q.split(units)])
    else:
        students, snapshot = running.population(replicas).to(process.device), None
        scalars = running.fit.engine.scalars().to(process.device)
        exponents = handover.exponents(running.fit.engine.exponents().to(process.device))
        dead = running.fit.is_dead @ process.depends_on.T  # a pupil may be new
        largest = running.fit.largest_start  # or many short fits would let the bound creep up
    if readouts is not None:
        squares, largest = readouts.square().cpu().numpy(), largest.copy()
        np.fmax.at(largest, process.scalar_owners[process.readouts], squares)

    origin = example - round(schedule.now * process.size)
    rows, scalars = students.handed_over(handover, key), handover.scalars(scalars)
    start = Start(rows, scalars, None, replicas, seed, example, origin, threads, exponents)
    start = replace(start, memory=_memory(process, start, running))
    same_rule = previous is not None and previous.settings[-1]["rule"] == rule_in_words(process)
    was_warned = same_rule and previous is not None and previous.fit.engine.backend == "torch"
    asked = options.engine, options.backend
    name, backend = (y if x == "auto" else x for x, y in zip(asked, saved_with, strict=True))
    engine = selection.start_engine(process, name, backend, start, was_warned)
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
        shows_readout=process.trains_readout or (previous is not None and previous.shows_readout),
        fingerprints=fingerprints(process, starts),
        prediction=Prediction(),
    )


def _stream_seed(process: Process, beginning: Beginning, previous: Stage | None) -> int:
    """A teacher that one trainer has moved must not take the same random steps under another."""
    if beginning.teacher is not None:
        return stream_key(beginning.seed, zlib.crc32(beginning.teacher.cpu().numpy().tobytes()))
    keeps_teacher = previous is not None and process.teacher_factor is not None
    return previous.fit.engine.start.seed if previous and keeps_teacher else beginning.seed


def _memory(process: Process, start: Start, running: Stage | None) -> Any:
    """A rule that is the same object keeps its state; a new one starts afresh."""
    kept, old = same_rules(process, running.process if running else None), []
    if running is not None and kept:

        def moved(part: Tensor) -> Tensor:  # state that was not on the student's device stays
            return part.to(process.device) if part.device == running.process.device else part

        old = running.process.split_memory(
            tree_map_only(Tensor, moved, running.fit.engine.memory())
        )
    needs_weights = process.changes_weights and not kept
    rows = start.rows.weights(start.key) if needs_weights else start.rows.weight[:1]
    rows = rows.expand(start.replicas, -1, -1)
    indices = range(len(process.learners))
    return process.join_memory(
        [old[i] if i in kept else process.initial_memory(i, rows) for i in indices]
    )


def _settings(
    engine: Engine, options: Options, starts: Starts, beginning: Beginning
) -> dict[str, Any]:
    return describe_process(engine.process, engine.start.scalars[0], starts) | {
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
