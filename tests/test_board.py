"""The board's first tab, asked as its page asks it."""

import html
import re

import numpy as np
import pytest
from learner_cases import TIMES, made_up
from problems import StopAt, fit, single
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from werkzeug.test import Client

import torchonline as to
from torchonline.cli import board_charts
from torchonline.cli.board_tab import BoardTab
from torchonline.results import charts
from torchonline.results.events import EventFile


class Page:
    def __init__(self, folder):
        logs = EventMultiplexer(size_guidance={"tensors": 0})
        data = MultiplexerDataProvider(logs.AddRunsFromDirectory(str(folder)).Reload(), str(folder))
        context = TBContext(data_provider=data, logdir=folder, sampling_hints={"scalars": 10**5})
        self.routes = BoardTab(context).get_plugin_apps()
        page = Client(self.routes["/page"]).get().json
        self.html, self.pictures = page["html"], page["pictures"]
        figures = re.findall("<figure>.*?</figure>", self.html)
        self.captions = [": ".join(re.findall("<b>(.*)</b>: (.*)</figc", x)[0]) for x in figures]
        self.legends = [re.findall("</span> (.*?)</small>", x) for x in figures]

    def axes(self, index):
        figures, original = [], board_charts.chart_figure
        with pytest.MonkeyPatch.context() as patch:
            kept = lambda *given: figures.append(original(*given)) or figures[0]  # noqa: E731
            patch.setattr(board_charts, "chart_figure", kept)
            assert "<svg" in Client(self.routes["/chart"]).get(self.pictures[index]).text
        return figures[0].axes


def log(folder, **curves):
    curves = {tag: curve + np.zeros(len(TIMES)) for tag, curve in curves.items()}
    EventFile(folder / "simulation").write_points(TIMES, curves)


def test_a_run_in_training_has_markers_on_its_whole_theory(tmp_path, without_pictures):
    options = {"replicas": 4, "theory": "auto", "log_dir": tmp_path / "run"}
    result = fit(single(), to.Hebbian(1.0), 4, 5, callbacks=[StopAt(2)], **options)
    page = Page(tmp_path / "run")
    assert page.captions == [f"run: {name}" for name in ("eps_g", "R_J", "Q", "R", "l")]
    chart, below = page.axes(0)
    (markers, line), errors = chart.lines, result.simulation.eps_g.values
    assert (markers.get_marker(), markers.get_linestyle(), line.get_marker()) == (
        "o",
        "None",
        "None",
    )
    assert np.allclose(markers.get_ydata()[:3].astype(float), errors.mean(0))
    assert line.get_xdata().tolist() == [0, 1, 2, 3, 4]
    assert np.allclose(line.get_ydata()[:3], result.theory.eps_g[:3])
    gap = (errors.mean(0) - result.theory.eps_g.values[:3])[1:] / errors.std(0, ddof=1)[1:] * 2
    assert np.allclose(below.lines[0].get_ydata()[-2:], gap)
    assert chart.get_title("right") == "simulated to $t$ = 2 of 4"


def test_each_run_has_its_own_charts_with_errors_and_the_newest_first(tmp_path):
    assert "No run has logged" in Page(tmp_path).html
    simulation, theory, settings = made_up(["a", "b"])
    log(tmp_path / "group", **charts.simulation_curves(simulation, theory, settings))
    log(tmp_path / "set", Q=1, eps_train=0, eps_g=1, loss_train=1, loss=2, Q_mean=3)
    (tmp_path / "cut" / "simulation").mkdir(parents=True)
    (tmp_path / "cut" / "simulation" / "events.out.tfevents.1").write_bytes(b"\xff" * 30)
    page = Page(tmp_path)
    assert page.captions[:5] == ["set: error", "group: eps_g", "group: R_J", "set: Q", "group: Q"]
    legends = dict(zip(page.captions, page.legends, strict=True))
    errors = ["eps_mean", "eps_vote", "eps_g/a", "eps_g/b", "eps_average/a"]
    assert legends["group: eps_g"] == errors
    assert legends["set: error"] == ["eps_g", "eps_train"]
    assert legends["set: loss"] == ["loss", "loss_train"] and legends["set: Q"] == []


def test_a_sweeps_points_share_charts_where_none_flattens_the_others(tmp_path):
    for size in range(1, 12):
        diverging = np.where(TIMES[-2] > TIMES, 3e38, np.inf) if size == 2 else size
        log(tmp_path / "sweep" / f"K={size}", eps_g=diverging, Q=size**2, R=size**2 - 2)
    page = Page(tmp_path)
    assert page.captions[:2] == ["sweep: eps_g (1 of 2)", "sweep: eps_g (2 of 2)"]
    assert page.legends[0] + page.legends[1] == [f"K={size}" for size in range(1, 12)]
    eps_g, Q, R = (page.axes(index)[0] for index in (0, 2, 4))
    assert [ax.get_yscale() for ax in (eps_g, Q, R)] == ["linear", "log", "symlog"]
    assert 0 < eps_g.get_ylim()[0] < 1 and 10 < eps_g.get_ylim()[1] < 11
    assert "diverged" in eps_g.get_title("right") and Q.get_title("right") == "no theory"


def test_users_names_stay_text(tmp_path):
    name = "<i>&#$\\oops$"
    log(tmp_path / "R&D é", **{f"{name}_test": np.nan, f"{name}_train": np.nan})
    page = Page(tmp_path)
    assert "<i>" not in page.html and html.unescape(page.captions[0]) == f"R&D é: {name}"
    assert len(page.axes(0)[0].lines) == 2
