"""One trainer for each point of a grid, and one labelled result."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch

from .._support import arguments
from .._support.reproducibility import one_torch_thread
from ..results.folder import SWEEP, folder_for
from ..results.result import SweepResult
from ..training.config import ResumedTimes, check_times
from ..training.signature import Signature
from ..training.trainer import Trainer
from . import old_points
from .assembly import assemble
from .dispatch import Dispatcher, start_workers
from .grid import Grid, GridPoint
from .job import PointJob, SweepSpec
from .messages import all_failed, check_function, warn_once
from .point_result import PointResult, SweepError
from .store import SweepStore

_BYTES_FOR_TIME = 64  # the least for a point: four variables, in its own result and the sweep's


def sweep(
    build: Callable[..., Trainer],
    grid: Mapping[str, Iterable[Any]],
    *,
    t_max: float,
    times: Any = 201,
    seed: int = 0,
    log_dir: str | PathLike | None = None,
    executor: Executor | None = None,
    resume: bool = False,
) -> SweepResult:
    """Fit `build(**point)` at every point of `grid`; the result has a dimension for each key.

    A point gives the numbers of `torch.manual_seed(seed); build(**point).fit(t_max, times=times)`
    on every executor. One that raises or diverges is recorded in `result.failure` and reported in
    one warning at the end. What a point lacks is NaN.

    Args:
        build: returns a `Trainer` without a `log_dir`, whose student it has just made.
        grid: a list of values for each of `build`'s arguments.
        seed: seeds the global generators before each `build`.
        log_dir: the folder for a TensorBoard run of each point, the finished points and
            `result.nc`. If it is taken, a warning names the folder that is used instead.
        executor: any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`.
            None shares out `torch.get_num_threads()` threads of this process, and on Linux
            sends long theories to as many helper processes.
        resume: keep the points that `log_dir` holds, and run the others.
    """
    checked = Grid(grid)
    check_function("build", build, checked.labels, "a Trainer")
    fit_times = check_times(0.0, t_max, times, size=1, recorded_now=False)
    count, each = len(checked.points), len(fit_times.points)
    arguments.fits_in_memory(
        f"A sweep of {count:,} points, with {each:,} times each,",
        count * each * _BYTES_FOR_TIME,
        torch.device("cpu"),
        "lower times, or use a smaller grid",
    )
    seed = arguments.integer("seed", seed, 0)
    folder = folder_for(SWEEP, log_dir, resume)
    spec = SweepSpec(
        function=build, seed=seed, t_max=fit_times.end, times=times, is_stored=folder is not None
    )
    start_workers(executor)

    results: dict[GridPoint, PointResult] = {}
    store: SweepStore | None = None

    def receive(point: GridPoint, result: PointResult) -> None:
        if store is not None:
            store.keep(point, result, has_curves=executor is None)
        results[point] = result

    with one_torch_thread() as threads, folder.held() if folder else nullcontext():
        spec = replace(spec, is_serial=executor is None and min(threads, count) == 1)
        if folder is not None:
            store = SweepStore(folder, checked, fit_times, spec.seed)
        path = None if store is None else store.path
        try:
            if store is not None and resume:
                builder = Dispatcher(PointJob, replace(spec, trains=False), executor, threads, None)
                results |= _finished(store, checked, builder)
                stored = np.concatenate([store.times, *(x.times for x in results.values())])
                spec = replace(spec, times=ResumedTimes(times, np.unique(stored)))
            if store is not None:
                store.begin()
            missing = [point for point in checked.points if point not in results]
            Dispatcher(PointJob, spec, executor, threads, folder).run(missing, receive)
        except SweepError as error:
            raise ValueError(*error.args) from None
        except KeyboardInterrupt as interrupt:
            interrupt.result = assemble(checked, results, spec.seed, path)  # type: ignore[attr-defined]
            raise
        results = {point: results[point] for point in checked.points}
        if all(result.raised for result in results.values()):
            raise all_failed("sweep", results)
        whole = assemble(checked, results, spec.seed, path)
        if store is not None:
            store.write_result(whole)
    warn_once(results, [point for point, result in results.items() if result.failure])
    return whole


def _finished(
    store: SweepStore, grid: Grid, dispatcher: Dispatcher
) -> dict[GridPoint, PointResult]:
    """The points that need not run again. Raises unless `build` still makes the same trainers."""
    finished, signatures, upgraded, outdated = {}, {}, {}, set()
    for point in grid.points:
        if (result := store.finished(point)) is not None:
            finished[point], signatures[point] = result, old_points.stored_signature(result)
        elif (signature := store.started(point)) is not None:
            signatures[point] = signature

    def compare(point: GridPoint, rebuilt: PointResult) -> None:
        if rebuilt.raised:
            raise store.refusal(
                f"at {point.name}, which it holds, build now fails with {rebuilt.failure}"
            )
        before = signatures[point]
        unknown = {"fluctuations"} - before.settings.keys()  # format 1 did not store it
        if changes := before.diff(Signature.from_json(rebuilt.identity), unknown):
            raise store.refusal(
                f"it has other settings: build has changed at {point.name}, where "
                + "; ".join(changes.values())
            )
        if point not in finished:
            return
        # Other callbacks are allowed, but they may not stop this point where the old ones did.
        if stopped_by := finished[point].identity.get("callbacks"):
            now = Signature.from_json(rebuilt.identity["callbacks"])
            if Signature.from_json(stopped_by).diff(now):
                outdated.add(point)
        elif new := old_points.upgraded(finished[point], rebuilt):
            upgraded[point] = new

    dispatcher.run(list(signatures), compare, may_show_progress=False)
    for point in outdated:
        store.discard(point)
    for point, result in upgraded.items():
        store.keep(point, result, has_curves=False)
    return {point: x for point, x in (finished | upgraded).items() if point not in outdated}
