"""`summary`, matrices in tables, and plots against a key, with a style and with clear legends."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from learner_cases import BIAS, SCATTER, curve, made_up, result_of
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import torchonline as to
from torchonline.results.plot_curves import short_labels

ETAS = [1.0, 0.1 ** (2 / 3), 9.0, 0.5]  # out of order, and one diverges


def build(eta, units=2, **options):
    shape = {"activation": "linear"}
    modules = to.Student(40, units, **shape), to.Teacher(40, units, noise_var=0.1, **shape)
    options = {"replicas": 6 if eta == 1 else 3, "backend": "torch"} | options
    return to.Trainer(*modules, to.GradientRule(eta), **options)


@pytest.fixture(scope="module")
def sweep():
    with pytest.warns(to.DivergenceWarning):
        result = to.sweep(build, {"eta": ETAS, "units": [2, 1]}, t_max=2, times=5)
    result.simulation.Q.loc[{"eta": 0.5, "units": 1, "replica": 1, "t": 2}] = np.nan
    return result


@pytest.fixture(scope="module")
def single():
    return build(0.5, replicas=2000, fluctuations=True, seed=0).fit(1, times=6)


def axes(**options):
    return FigureCanvasAgg(Figure(**options)).figure.add_subplot()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def theories(ax):
    return [line for line in ax.lines if all(line is not bars[0] for bars in ax.containers)]


class TestTables:
    def test_the_summary_has_each_points_own_mean_and_no_mean_of_survivors(self, sweep):
        table = sweep.summary()
        assert list(table)[:6] == ["eta", "units", "t", "eps_g", "eps_g_sem", "eps_g_theory"]
        assert len(table) == 4 * 2 * 5
        rows = table.set_index(["eta", "units", "t"])
        for eta, count in ((1.0, 6), (0.5, 3)):
            where = {"eta": eta, "units": 2, "t": 1.5, "unit": 0, "teacher_unit": 1}
            values, row = sweep.simulation.R_matrix.sel(where).values[:count], rows.loc[eta, 2, 1.5]
            assert row["R_matrix[0,1]"] == pytest.approx(values.mean())
            assert row["R_matrix[0,1]_sem"] == pytest.approx(values.std(ddof=1) / count**0.5)
            assert row["R_matrix[0,1]_theory"] == sweep.theory.R_matrix.sel(where)
        assert rows.Q.isna().groupby(["eta", "units"]).sum()[0.5].tolist() == [1, 0]
        assert np.isnan(rows.loc[1.0, 1, 1.5]["R_matrix[0,1]"])

    def test_each_replicas_row_has_the_entries_of_matrices(self, sweep):
        row = sweep.to_dataframe().set_index(["eta", "units", "replica", "t"]).loc[0.5, 2, 2, 1.0]
        where = {"eta": 0.5, "units": 2, "t": 1.0, "unit": 1, "teacher_unit": 0}
        assert row["R_matrix[1,0]"] == sweep.simulation.R_matrix.sel(where)[2]
        assert row["R_matrix[1,0]_theory"] == sweep.theory.R_matrix.sel(where)

    def test_learners_have_rows_and_an_observable_keeps_its_name(self):
        rows = result_of(*made_up(["b", "a"], ["Q_sem"])).summary().query("learner == 'a'")
        assert np.allclose(rows["cosine_between[b]"], curve("a", "b") / 1.1 + BIAS)
        assert np.allclose(rows.Q_sem, curve("Q_sem") + BIAS)
        assert np.allclose(rows.Q_sem_, SCATTER.std(ddof=1) / 3**0.5)

    def test_the_replicas_spread_stands_beside_the_predicted_one(self, single):
        last, values = single.summary().iloc[-1], single.simulation.R.values[:, -1]
        assert last.R_std == pytest.approx(values.std(ddof=1))
        assert last.R_std_theory == single.theory.R_std[-1]
        # R is nearly Gaussian. An estimated kurtosis gives the ratio a scatter of 3%.
        assert last.R_std_sem == pytest.approx(last.R_std / (2 * len(values)) ** 0.5, rel=0.12)


class TestPlots:
    def test_against_a_key_a_curve_without_any_point_says_why(self, sweep):
        assert legend(sweep.plot(x="units", ax=axes()))[2:] == ["eta=9 (diverged)", "eta=0.5"]

    def test_an_array_of_axes_is_refused(self, sweep):
        with pytest.raises(TypeError, match="one Matplotlib Axes"):
            sweep.plot(ax=Figure().subplots(2))

    def test_against_a_key_it_draws_the_last_time_in_order(self, sweep):
        ax, order = sweep.plot(x="eta", ax=axes()), np.argsort(ETAS)
        assert legend(ax) == ["units=2", "units=1"]
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("eta", r"$\epsilon_g$ at $t$ = 2")
        last = {"t": 2, "units": 1}
        means = sweep.simulation.eps_g.sel(last).mean("replica").values
        assert np.isnan(means).tolist() == [False, False, True, False]
        drawn = ax.containers[1][0].get_xydata().astype(float)
        np.testing.assert_allclose(drawn, np.c_[ETAS, means][order])
        np.testing.assert_array_equal(
            theories(ax)[1].get_ydata(), sweep.theory.eps_g.sel(last)[order]
        )

    def test_values_that_are_names_are_not_joined_by_a_line(self):
        result = to.sweep(
            lambda way: build(1, engine=way), {"way": ["weights", "overlap"]}, t_max=1, times=2
        )
        (line,) = theories(ax := result.plot(x="way", ax=axes()))
        assert [label.get_text() for label in ax.get_xticklabels()] == ["weights", "overlap"]
        assert (line.get_linestyle(), line.get_marker()) == ("None", "_")

    def test_bad_arguments_are_named_before_a_figure_is_made(self, sweep, single):
        figures = plt.get_fignums()
        for result, arguments, words in (
            (sweep, {"x": "etta"}, r"key of the sweep \('eta', 'units'\); got 'etta'"),
            (single, {"x": "eta"}, "this result is no sweep"),
            (single, {"colour": "k"}, "no argument 'colour'"),
            (single, {"ls": "wavy"}, "'wavy' is not a valid"),
            (sweep, {"variable": "eps_g_std"}, "needs fluctuations=True"),
        ):
            with pytest.raises((TypeError, ValueError), match=words):
                result.plot(**arguments)
        assert plt.get_fignums() == figures

    def test_a_style_reaches_the_line_or_the_markers(self, single):
        ax = single.plot(ax=axes(), c="red", ls="--", lw=3, marker="s", ms=9, capsize=2, alpha=0.5)
        (markers, caps, _), line = ax.containers[0], ax.lines[-1]
        assert (markers.get_marker(), markers.get_ms(), markers.get_ls()) == ("s", 9, "None")
        assert (line.get_marker(), line.get_lw(), line.get_ls()) == ("None", 3, "--")
        assert {(to_hex(x.get_color()), x.get_alpha()) for x in (markers, line, *caps)} == {
            ("#ff0000", 0.5)
        }

    def test_variables_that_only_the_theory_has(self, single):
        ax = single.plot("eps_g_std", ax=axes())
        np.testing.assert_array_equal(theories(ax)[0].get_ydata(), single.theory.eps_g_std)
        measured = single.simulation.eps_g.std("replica", ddof=1)
        assert np.allclose(ax.containers[0][0].get_ydata().astype(float), measured)
        ax = replace(single, simulation=single.simulation.drop_vars("Q")).plot("Q", ax=axes())
        np.testing.assert_array_equal(ax.lines[0].get_ydata(), single.theory.Q)
        assert not ax.containers and legend(ax)[0] == "theory"

    def test_the_training_error_stands_beside_the_main_one(self, single):
        both = single.simulation.assign(eps_train=single.simulation.eps_g / 2)
        ax = replace(single, simulation=both).plot(ax=axes())
        assert legend(ax) == [r"$\epsilon_g$", r"$\epsilon_\mathrm{train}$"]

    def test_the_legend_names_the_variables_that_share_an_axes(self, single):
        ax = single.plot("Q", ax=axes())
        assert legend(ax) == ["theory", "one run's standard deviation", "simulation"]
        assert legend(single.plot("R", ax=ax)) == ["$Q$", "$R$"] and ax.get_ylabel() == "$Q$, $R$"
        single.plot("R", ax=(ax := axes()), label="a")
        single.plot("l", ax=ax, label="length")
        assert legend(single.plot("Q", ax=ax, label="a")) == ["$R$, a", "length", "$Q$, a"]

    @pytest.mark.parametrize(
        ("variable", "limits", "options"),
        [
            ("R_matrix", None, {}),
            ("Q_matrix", (-0.1, 1.1), {}),
            ("Q_matrix_std", None, {"logy": True}),
        ],
    )
    def test_no_curve_is_drawn_under_the_legend(self, single, variable, limits, options):
        ax = axes(figsize=(4, 3), dpi=60)
        if limits:
            ax.set_ylim(limits)
        single.plot(variable, ax=ax, **options).figure.canvas.draw()
        box = ax.get_legend().get_window_extent()
        ax.get_legend().remove()
        ax.set_axis_off()
        ax.figure.canvas.draw()
        pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1]
        assert (pixels[int(box.y0) : int(box.y1), int(box.x0) : int(box.x1)] == 255).all()
        assert limits in (None, ax.get_ylim())

    def test_the_legends_numbers_are_rounded(self, sweep):
        assert legend(sweep.plot(ax=axes()))[::2] == [
            "eta=1, units=2",
            "eta=0.215, units=2",
            "eta=9, units=2 (diverged)",
            "eta=0.5, units=2",
        ]
        assert short_labels(np.array([0.03125, 131072, 0.1 + 0.2])) == ["0.03125", "131072", "0.3"]

    @given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5, unique=True), st.floats(0, 1))
    def test_rounded_numbers_stay_near_and_apart(self, values, shift):
        values = np.unique(np.array(values) * 1e-7 + shift)
        shown = np.array(short_labels(values), float)
        assert (np.diff(shown) > 0).all() and np.allclose(shown, values, 5e-3, 0)
