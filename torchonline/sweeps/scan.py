"""`scan`: a function at each point of a grid, and one labelled dataset."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

import xarray as xr

from .._support import arguments
from .._support.messages import warn
from ..dynamics.config import Config
from ..dynamics.model import Model
from ..theory.budget import NoTheory
from ..training.trainer import CHECK_BEFORE_FIT
from .dispatch import Dispatcher, start_workers
from .grid import Grid, GridPoint
from .job_base import Job, JobSpec, seeded
from .messages import all_failed, check_function, warn_once
from .point_result import PointResult, SweepError
from .scan_table import ScanPoint, ScanTable


def scan(
    function: Callable[..., Any],
    grid: Mapping[str, Iterable[Any]],
    *,
    seed: int = 0,
    executor: Executor | None = None,
) -> xr.Dataset:
    """Call `function(**point)` at every point of `grid`; the dataset has a dimension for each key.

    A point gives the numbers of `torch.manual_seed(seed); function(**point)` on every executor.
    One that raises is NaN, with the cause in the variable `failure`. Errors other than
    `theory.NoTheory` are also reported in one warning at the end. An exception that ends the scan,
    such as Ctrl-C, carries the finished points as `.result`.

    Args:
        function: returns a number, which becomes the variable `value`, or an `xarray.Dataset`.
            Its attributes become variables too, such as the `stable` of `theory.fixed_point`.
            What a point lacks is NaN.
        grid: a list of values for each of `function`'s arguments.
        seed: seeds the global generators before each call.
        executor: any `concurrent.futures.Executor`. Within one process the points run one after
            another, so it takes a `ProcessPoolExecutor` or Dask to use several cores.
    """
    checked = Grid(grid, "function")
    check_function("function", function, checked.labels, "a number or a Dataset")
    spec = JobSpec(function=function, seed=arguments.integer("seed", seed, 0))
    start_workers(executor)

    table, ended = ScanTable(checked), dict[GridPoint, PointResult]()

    def receive(point: GridPoint, result: PointResult) -> None:
        table.add(point, result)
        ended[point] = result

    try:
        Dispatcher(_ScanJob, spec, executor, 1, None).run(checked.points, receive)
    except SweepError as error:
        raise ValueError(*error.args) from None
    except (KeyboardInterrupt, TypeError, ValueError) as error:
        error.result = table.to_dataset()  # type: ignore[union-attr]
        raise
    results = {point: ended[point] for point in checked.points}
    if table.is_empty:
        if any(result.raised for result in results.values()):
            raise all_failed("scan", results)
        first = checked.points[0]
        warn(f"No point of the scan has a theory. At {first.name}: {results[first].failure}")
    has_diverged = {point for point, x in results.items() if isinstance(x, ScanPoint) and x.failure}
    warn_once(results, [point for point, x in results.items() if x.raised or point in has_diverged])
    return table.to_dataset()


class _ScanJob(Job):
    """Calls the function. The global generators are its own meanwhile, so other threads wait."""

    function_name = "function"

    def work(self) -> PointResult:
        token = CHECK_BEFORE_FIT.set(self._claim_modules)
        try:
            with seeded(self.spec.seed):
                return ScanPoint.of_answer(self.call_function())
        except NoTheory as refusal:  # an answer in a phase diagram, and no error of the user's
            return PointResult(failure=f"NoTheory: {refusal}")
        finally:
            CHECK_BEFORE_FIT.reset(token)

    def _claim_modules(self, config: Config, model: Model) -> None:
        self.claim_students(config, model)
        if model.teacher_factor is not None:  # a fit leaves a drifting teacher where it ends
            self.claim("Teacher", config.drifting_weight)
