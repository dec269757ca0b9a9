"""Refuses a choice of engine or theory that cannot work, and a run that cannot fit in memory."""

import torch

from .._support import arguments
from ..dynamics.description import working_bytes
from ..dynamics.process import Process
from ..engines import selection
from ..theory.methods import unsupported
from .fit import recorded_memory
from .stage import Options

_ARRAYS_TO_MEASURE = 8
_COPIES_AT_A_START = 7


def check_feasible(
    process: Process, options: Options, points: int, start_apart: bool, has_weights: bool
) -> None:
    """Replicas that `start_apart` either are compact, or each `has_weights`, N for a row."""
    engine, problem = selection.choose(process, options.engine, options.backend), process.problem
    if options.theory not in (None, "auto") and (reason := unsupported(process, options.theory)):
        raise ValueError(
            f"theory={options.theory!r} is not available: {reason}. Use theory='auto'."
        )

    rows, replicas, learners = process.rows, options.replicas, len(process.learners)
    needs_weights = engine.name == "weights" or process.inputs.spectrum is not None
    lifts = start_apart and (has_weights or needs_weights)
    length = process.size if lifts else start_apart * (process.span.size + 4 * rows)
    state = replicas * (engine.bytes_per_replica(process) + _COPIES_AT_A_START * 8 * rows * length)
    state += working_bytes(rows * process.size, process.fixed_rows.numel())
    units = max(learner.units for learner in process.learners)
    each_learner = (
        6 + units * (units + problem.truth_units) + problem.members + len(problem.watched)
    )
    each_point = (
        learners * (each_learner + learners - 1) + process.scalars + len(process.observables)
    )
    each_point += recorded_memory(process, replicas, points)
    # Measuring a point takes several arrays with a number for each pair of rows.
    pairs = rows * (rows + problem.truth_units)
    record = 8 * replicas * (3 * each_point * points + _ARRAYS_TO_MEASURE * pairs)
    what = (
        f"A run with replicas={replicas:,} and units={sum(x.units for x in process.learners):,} at "
        f"in_features={process.size:,}, with {points:,} points,"
    )
    fix = "lower replicas, units, in_features or times"
    if lifts:
        fix += ". It starts from every replica's own weights, which takes several copies of them"
    on_cpu = process.device.type == "cpu"
    arguments.fits_in_memory(what, state + record * on_cpu, process.device, fix)
    if not on_cpu:
        arguments.fits_in_memory(what, record, torch.device("cpu"), fix)
