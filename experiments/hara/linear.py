"""The simulation of Hara, Katahira and Okada, which all of their figures share."""

import xarray as xr

import torchonline as to
from experiments.figure import ERROR, TIME, Figure, Panel

N, PERTURBATION_VAR = 1000, 0.01
OUTPUT_COUNTS = (1, 3, 5, 8)


def train(figure: Figure, rule: to.SNP | to.DNP, units: int, t_max: float) -> to.Result:
    """A linear student and teacher with `units` outputs, both drawn from N(0, 1/N)."""
    teacher = to.Teacher(N, units, activation="linear", device=figure.device)
    student = to.Student(N, units, activation="linear", device=figure.device)
    folder = figure.folder / f"{type(rule).__name__},M={units},eta={rule.eta:.3g}"
    return to.Trainer(student, teacher, rule, replicas=8, log_dir=folder).fit(t_max)


def residual_error(figure: Figure, eta: float, units: int, gamma: float) -> xr.DataArray:
    """Each replica's ε_g under DNP, averaged from 15 to 20 relaxation times."""
    limit = to.theory.hara.stability_limit(units=units, gamma=gamma)
    relaxation_time = 1 / (2 * eta * (1 - eta / limit))
    result = train(figure, to.DNP(eta, PERTURBATION_VAR, gamma), units, 20 * relaxation_time)
    return result.simulation.eps_g.sel(t=slice(15 * relaxation_time, None)).mean("t", skipna=False)


def panel_for_each_output_count(figure: Figure) -> dict[int, Panel]:
    panels = figure.panels(*[(TIME, ERROR)] * len(OUTPUT_COUNTS), yscale="log")
    for units, panel in zip(OUTPUT_COUNTS, panels, strict=True):
        panel.ax.set_title(f"$M$ = {units}")
    return dict(zip(OUTPUT_COUNTS, panels, strict=True))
