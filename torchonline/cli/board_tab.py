"""The board's first tab, a TensorBoard plugin. It draws the logged scalars as they arrive."""

import json
import threading
from collections import defaultdict
from html import escape
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import urlencode

import numpy as np
from tensorboard.backend.http_util import Respond
from tensorboard.context import RequestContext
from tensorboard.data.provider import RunTagFilter
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request, Response

from ..dynamics.variables import COUNTED_ERRORS
from ..results.charts import GAP, variable_of
from ..results.events import STEPS_PER_TIME
from .board_charts import COLOURS, Chart, CurvePoints, LoggedCurve, chart_rows, chart_svg

_SCALARS = {"experiment_id": "", "plugin_name": "scalars"}
_RUNS = ("simulation", "theory")  # the two TensorBoard runs in a run's folder
_FEW = 2  # charts in the first row; with no more, the rows are joined to fill the screen

# The page is replaced only when its charts change. A picture stays until its successor has loaded.
_SCRIPT = """
let shown;
export async function render() {
  try {
    if (shown && (document.hidden || !innerWidth)) return;
    const {html, pictures} = await (await fetch("page")).json();
    if (html !== shown) document.body.innerHTML = shown = html;
    [...document.images].forEach((image, i) => {
      if (image.getAttribute("src") !== pictures[i]) image.src = pictures[i];
    });
  } finally {
    setTimeout(render, 3000);
  }
}
"""
_HEADER = """<style>
body { margin: 12px 16px; font: 14px sans-serif; color: #222; background: white }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 0 8px }
section:only-of-type { grid-template-columns: repeat(auto-fill, minmax(420px, 1fr)) }
figure { margin: 14px 0 0; overflow-wrap: anywhere }
img { display: block; width: 100%; aspect-ratio: 6 / 5 }
small { display: inline-block; margin-left: 12px }
</style>
<b>○ Markers are the simulation</b>, as the mean of its replicas. <b>— Lines are the theory.</b>
The gap is their difference in standard errors; by chance alone it stays mostly in the grey band.
"""


class BoardTab(TBPlugin):
    """A chart for each variable of each run or sweep, with the newest run first."""

    plugin_name = "torchonline"

    def __init__(self, context: TBContext) -> None:
        self._data, self._root = context.data_provider, Path(context.logdir).name
        self._most_points = context.sampling_hints["scalars"]
        self._drawing = threading.Lock()  # requests come in threads, and Matplotlib allows one

    def is_active(self) -> bool:
        return True

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(
            tab_name="Simulation and theory",
            es_module_path="/index.js",
            disable_reload=True,
        )

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {"/index.js": self._script, "/page": self._page, "/chart": self._chart}
        return {path: Request.application(respond) for path, respond in routes.items()}

    def _script(self, request: Request) -> Response:
        return Respond(request, _SCRIPT, "text/javascript")

    def _page(self, request: Request) -> Response:
        """The page's HTML, and the addresses of its pictures, which change with their points."""
        versions = self._versions()
        rows = chart_rows(versions)
        if rows and len(rows[0]) <= _FEW:
            rows = [[chart for row in rows for chart in row]]
        sections = (f"<section>{''.join(map(self._figure, row))}</section>" for row in rows)
        html = _HEADER + ("".join(sections) if rows else "<p>No run has logged a point yet.")
        pictures = []
        for chart in (chart for row in rows for chart in row):
            version = sum(versions[folder][tag] for folder, tag in chart.curves)
            query = {"variable": _axis_name(chart), "curves": json.dumps(chart.curves)}
            pictures.append(f"chart?{urlencode(query | {'version': version})}")
        return Respond(request, {"html": html, "pictures": pictures}, "application/json")

    def _versions(self) -> dict[str, dict[str, float]]:
        """For each run's folder, newest first, and each tag: a number that a new point changes."""
        scalars = self._data.list_scalars(RequestContext(), **_SCALARS)
        runs = self._data.list_runs(RequestContext(), experiment_id="")
        versions: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for run in sorted(runs, key=lambda run: -(run.start_time or 0)):
            path = PurePath(run.run_name)
            for tag, series in scalars.get(run.run_name, {}).items():
                if path.name in _RUNS and series.max_step is not None:
                    versions[str(path.parent)][tag] += series.max_wall_time + series.max_step
        return versions

    def _figure(self, chart: Chart) -> str:
        name = escape(self._root if chart.folder == "." else chart.folder)
        part = f" ({chart.part + 1} of {chart.parts})" if chart.parts > 1 else ""
        legend = "".join(
            f'<small><span style="color: {colour}">●</span> {escape(label)}</small>'
            for colour, label in zip(COLOURS, chart.labels, strict=False)
            if label
        )
        caption = f"<figcaption><b>{name}</b>: {escape(_axis_name(chart))}{part}</figcaption>"
        return f'<figure>{caption}<img loading="lazy" alt="">{legend}</figure>'

    def _chart(self, request: Request) -> Response:
        curves = [self._points(LoggedCurve(*x)) for x in json.loads(request.args["curves"])]
        with self._drawing:
            svg = chart_svg(request.args["variable"], curves)
        return Respond(request, svg, "image/svg+xml", expires=3600)

    def _points(self, curve: LoggedCurve) -> CurvePoints:
        def read(run: str, tag: str) -> np.ndarray:
            run = str(PurePath(curve.folder, run))
            found = self._data.read_scalars(
                RequestContext(),
                **_SCALARS,
                downsample=self._most_points,
                run_tag_filter=RunTagFilter([run], [tag]),
            )
            points = [(x.step / STEPS_PER_TIME, x.value) for x in found.get(run, {}).get(tag, ())]
            return np.reshape(points, (-1, 2)).T

        simulation, theory = (read(run, curve.tag) for run in _RUNS)
        return CurvePoints(simulation, theory, read("simulation", f"{GAP}/{curve.tag}"))


def _axis_name(chart: Chart) -> str:
    is_counted = any(variable_of(curve.tag) in COUNTED_ERRORS for curve in chart.curves)
    return "error" if is_counted else chart.variable
