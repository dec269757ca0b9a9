"""Several learners, their vote and users' observables, in plots, tables, files and charts."""

import io

import numpy as np
import pytest
from learner_cases import BIAS, SCATTER, TIMES, curve, drawn, made_up, result_of
from matplotlib.figure import Figure
from problems import read_scalars

import torchonline as to
from torchonline.results import charts
from torchonline.results.events import EventFile
from torchonline.results.picture import overview

AWKWARD = ["$\\oops$", "_hidden", "a/b", "a%2Fb", "a,b", "<b>&#", "../é"]
AWKWARD_OBSERVABLES = ["$\\oops$", "_m", "..", "a b", "curves", "settings", "observed", "mean"]


def axes():
    return Figure().add_subplot()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def log(folder, simulation, theory, settings):
    curves = charts.simulation_curves(simulation, theory, settings)
    EventFile(folder / "simulation").write_points(TIMES, curves)
    return read_scalars(folder / "simulation")


def test_the_learner_comes_after_the_time():
    simulation, theory, settings = made_up(["b", "a", "c"])  # as many as replicas
    simulation["rule_state"] = np.zeros((9, 3, 3, 2))
    result = result_of(simulation, theory, settings)
    assert result.simulation.rule_state.dims == ("replica", "t", "learner", "rule_state_0")
    assert result.simulation.eps_vote.dims == result.simulation.m.dims == ("replica", "t")
    assert result.theory.cosine_between.dims == ("t", "learner", "other_learner")
    assert np.array_equal(result.theory.Q.sel(learner="a"), curve("Q", "a"))
    assert np.allclose(result.simulation.Q.sel(learner="b", replica=1), curve("Q", "b") + BIAS)


def test_the_default_plot_sets_the_other_errors_beside_each_learners():
    result = result_of(*made_up(["b", "a"]))
    ax = result.plot(ax=axes())
    expected = {
        "b": curve("eps_g", "b"),
        "a": curve("eps_g", "a"),
        "vote": curve("eps_vote"),
        "mean weights": curve("eps_mean"),
        "b, averaged": curve("eps_average", "b"),
    }
    assert legend(ax) == list(expected)
    lines = [line for line in ax.lines if line.get_linestyle() == "-"]
    for (label, values), line, bars in zip(expected.items(), lines, ax.containers, strict=True):
        assert np.allclose(drawn(ax)[label], values + BIAS)
        assert np.array_equal(line.get_ydata(), values) and line.get_color() == bars[0].get_color()
    assert legend(result.plot("eps_g", ax=axes())) == ["b", "a"]
    assert np.allclose(drawn(result.plot("m", ax=axes()))["simulation"], curve("m") + BIAS)
    assert legend(result_of(*made_up([], vote=False)).plot(ax=axes())) == ["student", "averaged"]


def test_each_pair_is_drawn_and_charted_once_if_it_has_a_cosine(tmp_path):
    parts = made_up(["a", "b", "c"])
    for values in parts[:2]:
        values["cosine_between"][..., [0, 1], [1, 0]] = np.nan  # they differ in width
    ax, logged = result_of(*parts).plot("cosine_between", ax=axes()), log(tmp_path, *parts)
    assert legend(ax) == ["a and c", "b and c"]
    assert [tag for tag in logged if "cosine" in tag] == [
        "cosine_between/a,c",
        "cosine_between/b,c",
    ]
    assert np.allclose(drawn(ax)["b and c"], curve("b", "c") / 1.1 + BIAS)
    assert np.allclose(logged["cosine_between/b,c"][:, 1], curve("b", "c") / 1.1 + BIAS)


@pytest.mark.parametrize(("count", "panels"), [(1, 5), (20, 6)])
def test_the_overview_has_the_cosines_and_observables(count, panels):
    result = result_of(*made_up([f"s{i}" for i in range(count)]))
    figure = overview(result.simulation, result.theory)
    assert len(figure.axes) == panels and figure.axes[-1].get_ylabel() == "m"
    assert {"vote", "mean weights"} <= set(legend(figure.axes[0]))
    assert max(len(legend(ax)) for ax in figure.axes) <= 12


def test_the_table_has_a_row_for_each_learner():
    table = result_of(*made_up(["b", "a"])).to_dataframe()
    assert list(table.columns[:3]) == ["replica", "t", "learner"] and len(table) == 3 * 9 * 2
    assert "cosine_between" not in table
    rows = table.query("learner == 'a' and replica == 2")
    assert np.allclose(rows.eps_g, curve("eps_g", "a") + BIAS + SCATTER[2])
    assert np.array_equal(rows.eps_g_theory, curve("eps_g", "a"))
    assert np.array_equal(rows.eps_vote_theory, curve("eps_vote"))
    assert np.array_equal(rows.m_theory, curve("m")) and rows.eps_average.isna().all()


def test_charts_and_their_gaps(tmp_path):
    simulation, theory, settings = made_up(["b", "a"])
    logged = log(tmp_path, simulation, theory, settings)
    expected = {
        f"{name}/{who}": curve(name, who) for name in charts.MAIN_VARIABLES for who in ("a", "b")
    }
    expected |= {name: curve(name) for name in ("eps_vote", "eps_mean", "m")}
    expected["eps_average/b"] = curve("eps_average", "b")
    gaps = {f"{charts.GAP}/{tag}" for tag in expected}
    assert set(logged) == {*expected, *gaps, "cosine_between/b,a"}
    predicted = charts.theory_curves(theory, settings)
    for tag, values in expected.items():
        assert np.array_equal(predicted[tag], values)
        assert np.allclose(logged[tag][:, 1], values + BIAS)
        assert np.allclose(logged[f"{charts.GAP}/{tag}"][:, 1], BIAS / 0.01 * 3**0.5)


def test_a_divergence_is_charted_and_a_narrower_learners_padding_is_not(tmp_path):
    simulation, _, settings = made_up(["wide", "narrow"])
    settings |= {"student['wide'].readout": [1, 1], "student['narrow'].readout": [1]}
    settings["watch"] = ["old"]
    simulation |= {"readout": np.ones((9, 3, 2, 2)), "eps_watch": np.ones((9, 3, 2, 1))}
    simulation["readout"][:, :, 1, 1] = np.nan
    for name in ("Q", "readout"):
        simulation[name][5:, 0, 0] = np.nan
    logged = log(tmp_path, simulation, {}, settings)
    assert {tag for tag in logged if tag.startswith(("readout", "eps_watch"))} == {
        *("readout/wide/0", "readout/wide/1", "readout/narrow/0"),
        *("eps_watch/wide/old", "eps_watch/narrow/old"),
    }
    assert np.isnan(logged["readout/wide/1"][:, 1]).tolist() == [False] * 5 + [True] * 4


def test_awkward_names_stay_plain_text_in_files_pictures_and_tags(tmp_path):
    parts = made_up(AWKWARD, AWKWARD_OBSERVABLES)
    result = result_of(*parts)
    result.save(tmp_path / "result.nc")
    loaded = to.load(tmp_path)
    assert loaded.simulation.identical(result.simulation) and loaded.theory.identical(result.theory)
    assert loaded.settings == result.settings
    assert loaded.to_dataframe().equals(result.to_dataframe())

    for name in ("eps_g", "cosine_between", "$\\oops$"):
        ax = loaded.plot(name, ax=axes())
        ax.figure.savefig(io.BytesIO(), dpi=20)  # which fails if \oops is read as mathematics
    assert len(legend(loaded.plot("Q", ax=axes()))) == len(AWKWARD)

    logged = log(tmp_path, *parts)
    for name, count in (("Q", 7), ("cosine_between", 21)):
        assert len([tag for tag in logged if tag.split("/")[:-1] == [name]]) == count
    assert {"Q/a%2Fb", "Q/a%252Fb", "observed/curves"} <= set(logged)
    assert not {"curves", "settings"} & set(logged)
