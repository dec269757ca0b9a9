"""A result's file, table and plots."""

from dataclasses import replace

import h5py
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import xarray as xr
from matplotlib.colors import to_hex
from problems import ensemble, fit, single
from sweep_cases import SHORT, build

import torchonline as to


class TestResultFile:
    @pytest.mark.parametrize("theory", ["auto", None])
    def test_it_holds_everything(self, theory, tmp_path):
        student, teachers = ensemble()
        options = {"theory": theory, "seed": 2**64 - 1, "watch": {"é": teachers}, "test_size": 3}
        result = fit((student, teachers), to.Hebbian(1.0), replicas=4, **options)
        result.save(tmp_path / "new folder" / "r.nc")
        loaded = to.load(str(tmp_path / "new folder" / "r.nc"))
        assert loaded.simulation.identical(result.simulation)
        assert loaded.theory is None if theory is None else loaded.theory.identical(result.theory)
        for name in ("theory_note", "engine", "backend", "seed", "settings"):
            assert getattr(loaded, name) == getattr(result, name)
        with xr.open_dataset(tmp_path / "new folder" / "r.nc", group="simulation") as plain:
            assert plain.eps_g.equals(result.simulation.eps_g)

    def test_what_it_cannot_read_is_named(self, tmp_path):
        path = tmp_path / "r.nc"
        fit(single(), to.Hebbian(1.0)).save(path)
        with h5py.File(path, "a") as file:
            file.attrs["format_version"] = 99
        with pytest.raises(ValueError, match="format version 99, which is newer"):
            to.load(path)
        path.write_bytes(path.read_bytes()[:500])
        with pytest.raises(ValueError, match="damaged"):
            to.load(path)
        with pytest.raises(FileNotFoundError):
            to.load(tmp_path / "missing.nc")

    def test_what_a_user_adds_is_kept(self, tmp_path):
        result = fit(single(), to.Hebbian(1.0))
        mine = result.simulation.assign(
            good=result.simulation.eps_g < 0.4, day=np.datetime64("2020-01-02", "ns"), note="é"
        )
        mine = mine.assign_coords(examples=100 * mine.t).isel(unit=0).assign_attrs(by="me")
        replace(result, simulation=mine).save(tmp_path / "r.nc")
        assert to.load(tmp_path / "r.nc").simulation.identical(mine)

    def test_a_result_without_points(self, tmp_path):
        result = fit(single(), to.Hebbian(1.0))
        empty = result.simulation.isel(t=slice(0))  # as after a Ctrl-C before the first point
        replace(result, simulation=empty).save(tmp_path / "r.nc")
        assert to.load(tmp_path / "r.nc").simulation.identical(empty)

    def test_no_flipped_bit_loads_as_another_result(self, tmp_path):
        path, (student, teacher) = tmp_path / "r.nc", single()
        result = fit((student, teacher), to.Hebbian(1.0), theory="auto", watch={"old": teacher})
        result.save(path)
        sound = path.read_bytes()
        for bit in range(0, 8 * len(sound) - 512, 97):  # all but the digest's own mark
            damaged = bytearray(sound)
            damaged[bit // 8] ^= 1 << bit % 8
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="damaged"):
                to.load(path)

    @pytest.mark.parametrize("name", ["eps_g", "t"])
    def test_other_readers_see_a_flipped_bit_too(self, name, tmp_path):
        path, result = tmp_path / "r.nc", fit(single(), to.Hebbian(1.0))
        result.save(path)
        damaged = bytearray(path.read_bytes())
        damaged[damaged.index(result.simulation[name].values.tobytes()) + 14] ^= 16
        path.write_bytes(damaged)
        with h5py.File(path) as file, pytest.raises(OSError, match="filter returned failure"):
            file["simulation"][name][:]


class TestTable:
    def test_a_fit_has_a_row_for_each_replica_and_time(self):
        result = fit(ensemble(), to.Hebbian(1.0), replicas=3, theory="auto", test_size=5)
        table = result.to_dataframe()
        both = [name + end for name in ("eps_g", "R_J", "R", "Q", "l") for end in ("", "_theory")]
        plain = [name for name in table if "[" not in name and "_error" not in name]
        assert sorted(plain) == sorted(["replica", "t", "eps_test", *both]) and len(table) == 15
        assert {"R_matrix[0,0]", "R_BJ[4]", "R_BJ[4]_theory"} <= set(table)
        row = table.set_index(["replica", "t"]).loc[2, 0.75]
        assert (row.Q, row.Q_theory) == (result.simulation.Q[2, 3], result.theory.Q[3])
        assert "Q_theory" not in replace(result, theory=None).to_dataframe()

    def test_a_sweep_has_its_keys_too(self):
        result = to.sweep(build, {"eta": [1.0, 0.2], "theory": [None, "auto"]}, **SHORT)
        table = result.to_dataframe()
        assert list(table)[:4] == ["eta", "theory", "replica", "t"] and len(table) == 2 * 2 * 4 * 5
        row = table.set_index(list(table)[:4]).loc[0.2, "auto", 3, 1.5]
        assert result.simulation.R[1, 1, 3, 3] == row.R and row.R_theory == result.theory.R[1, 1, 3]
        assert table.R_theory.isna().tolist() == (table.theory == "None").tolist()


class TestPlot:
    @pytest.fixture
    def result(self):
        yield fit(ensemble(count=3), to.Hebbian(1.0), 2, 11, replicas=4, theory="auto")
        plt.close("all")

    def test_theory_is_a_line_and_simulation_has_error_bars(self, result):
        ax = result.plot()
        points, _, (bars,) = ax.containers[0]
        errors = result.simulation.eps_g
        assert np.allclose(points.get_ydata().astype(float), errors.mean("replica"))
        assert np.allclose(
            [np.ptp(bar[:, 1]) / 2 for bar in bars.get_segments()],
            errors.std("replica", ddof=1) / 2,
        )
        assert np.allclose(ax.lines[-1].get_ydata(), result.theory.eps_g)

    def test_log_axes_on_the_users_axes(self, result):
        ax = plt.subplots()[1]
        assert result.plot("R_BJ", ax=ax, logx=True, logy=True) is ax
        assert (ax.get_xscale(), ax.get_yscale(), len(ax.containers)) == ("log", "log", 3)

    def test_a_misspelt_variable(self, result):
        with pytest.raises(ValueError, match="Did you mean 'eps_g'"):
            result.plot("epsg")

    def test_each_label_has_one_colour_and_names_its_result(self, result):
        ax = result.plot(label="_first")
        result.plot(ax=ax, label=r"$\eta=2$")
        result.plot("R_BJ", ax=ax, label="third")
        assert [text.get_text().strip() for text in ax.get_legend().texts] == [
            "_first", r"$\eta=2$", *(f"third, member={i}" for i in range(3))
        ]  # fmt: skip
        colours = [to_hex(line.get_color()) for line in ax.lines]
        assert colours == [to_hex(f"C{i}") for i in [0] * 2 + [1] * 2 + [2] * 6]
        assert len({bars[0].get_marker() for bars in ax.containers[2:]}) == 3

    def test_a_trained_readout_has_a_curve_for_each_unit(self, result):
        modules = single(50, 2, activation="erf", readout="sum")
        trained = fit(modules, to.GradientRule(0.5, readout_eta=0.5))
        drawn = [bars[0].get_ydata() for bars in trained.plot("readout").containers]
        assert np.array_equal(np.array(drawn, float).T, trained.simulation.readout[0])

    def test_without_eps_g_it_draws_the_counted_error_or_asks_for_it(self, result):
        data = torch.randn(20, 100)
        tested = fit(single(), to.Hebbian(1.0), inputs=data, test_size=10)
        drawn = tested.plot().containers[0][0].get_ydata().astype(float)
        assert np.array_equal(drawn, tested.simulation.eps_train[0])
        with pytest.raises(ValueError, match="set the Trainer's test_size"):
            fit(single(), to.Hebbian(1.0), inputs=lambda count, _: torch.ones(count, 100)).plot()
