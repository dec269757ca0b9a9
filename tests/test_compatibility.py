"""Files that earlier versions wrote. Add new ones for a new format, and never rewrite these."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored_runs
import torch
from problems import Margin, RunningBaseline, every_pair

import torchonline as to

pytestmark = pytest.mark.usefixtures("without_pictures")

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def old_random_numbers(monkeypatch):
    """Without blocks of examples, these small runs draw what they drew when they were stored."""
    monkeypatch.setattr("torchonline.engines.compiled.overlap.in_blocks", lambda plan, size: plan)


def run(folder, engine, backend, callbacks=()):
    """The run that left `fixtures/fit-v1`, stopped at t = 1. Its weights need no generator."""
    teacher, student = (
        to.Teacher(24, 2, activation="linear"),
        to.Student(24, 2, activation="linear"),
    )
    teacher.weight.copy_(torch.eye(24)[:2])
    student.weight.data = torch.eye(24)[2:4].clone()
    rule = to.DNP(0.1, 0.01) if engine == "overlap" else RunningBaseline(0.05)
    trainer = to.Trainer(
        student, teacher, rule, replicas=4, seed=7, engine=engine, backend=backend, test_size=10,
        watch={"first": teacher}, log_dir=folder, resume=True, callbacks=callbacks,
    )  # fmt: skip
    return trainer.fit(2, times=5)


def test_a_result_of_format_1_opens():
    result = to.load(FIXTURES / "fit-v1" / "result.nc")
    assert (result.engine, result.backend, result.seed) == ("overlap", "compiled", 7)
    assert result.settings[0]["rule"] == "DNP(eta=0.1, perturbation_var=0.01, gamma=1.0)"
    assert dict(result.simulation.eps_watch.sizes) == {"replica": 4, "t": 3, "watched": 1}
    assert len(result.simulation) == 9 and np.allclose(result.simulation.eps_g[:, 0], 2)
    expected = to.theory.hara.error([0, 0.5, 1], eta=0.1, units=2, perturbation_var=0.01)
    assert result.theory.eps_g.values == pytest.approx(expected)


@every_pair
def test_a_checkpoint_of_format_1_resumes(engine, backend, tmp_path, old_random_numbers):
    source = FIXTURES / "fit-v1" / f"{engine}-{backend}.pt"
    shutil.copy(source, tmp_path / "checkpoint.pt")
    errors = run(tmp_path, engine, backend).simulation.eps_g.values
    assert np.array_equal(errors[:, :3].T, torch.load(source, weights_only=True)["values"]["eps_g"])
    assert errors.shape == (4, 5) and np.isfinite(errors).all()
    if backend == "compiled":  # its examples do not depend on the version of torch
        unbroken = run(tmp_path / "whole", engine, backend).simulation.eps_g
        np.testing.assert_allclose(errors, unbroken, rtol=1e-4)


def committee(folder, rule=to.GradientRule(0.5), callbacks=()):  # noqa: B008
    """It left `fit-v1/committee*.pt` and, with a trained readout, `fit-v2`. They stop at t = 5."""
    teacher = to.Teacher(24, 2, activation="erf", readout=[1.0, -0.5])
    student = to.Student(24, 3, activation="erf", readout="mean")
    teacher.weight.copy_(torch.eye(24)[:2])
    student.weight.data = torch.eye(24)[2:5].clone()
    options = {"replicas": 2, "seed": 7, "log_dir": folder, "resume": True, "callbacks": callbacks}
    return to.Trainer(student, teacher, rule, **options).fit(10, times=201)


either_format = pytest.mark.parametrize(
    ("source", "readout_eta"), [("fit-v1/committee.pt", 0), ("fit-v2/checkpoint.pt", 0.3)]
)


@either_format
def test_a_half_done_committee_keeps_its_times_and_goes_on(
    source, readout_eta, tmp_path, old_random_numbers
):
    shutil.copy(FIXTURES / source, tmp_path / "checkpoint.pt")
    saved = torch.load(FIXTURES / source, weights_only=True)
    rule = to.GradientRule(0.5, readout_eta=readout_eta)
    result, unbroken = committee(tmp_path, rule), committee(tmp_path / "whole", rule)
    assert np.array_equal(result.simulation.t, saved["planned_times"])
    assert np.array_equal(result.simulation.eps_g[:, :101].T, saved["values"]["eps_g"])
    assert ("readout" in result.simulation) == bool(readout_eta)
    np.testing.assert_allclose(result.simulation.eps_g, unbroken.simulation.eps_g, rtol=1e-4)
    np.testing.assert_allclose(result.theory.eps_g, unbroken.theory.eps_g, rtol=1e-6)


@either_format
def test_a_checkpoint_from_before_blocks_goes_on_in_blocks_from_its_state(
    source, readout_eta, tmp_path
):
    source = FIXTURES / source
    shutil.copy(source, tmp_path / "checkpoint.pt")
    ours = committee(tmp_path, to.GradientRule(0.5, readout_eta=readout_eta)).simulation
    for name in ["R_matrix", "Q_matrix"] + ["readout"] * bool(readout_eta):
        values = ours[name].values.swapaxes(0, 1)
        assert np.array_equal(values[:101], torch.load(source, weights_only=True)["values"][name])
        steps = np.abs(np.diff(values, axis=0))
        assert 0 < steps[100].max() < steps[:100].max()  # one example more, and no jump


def test_a_pickled_optimal_rule_of_the_first_release_loads():
    assert pickle.loads(b"ctorchonline.rules.sign_rules\nOptimalRule\n)\x81.") == to.OptimalRule()


def test_a_committee_with_an_optimisers_state_goes_on(tmp_path):
    source = FIXTURES / "fit-v1" / "committee-adam.pt"
    shutil.copy(source, tmp_path / "checkpoint.pt")
    errors = committee(tmp_path, to.TorchOptimizer(torch.optim.Adam, lr=0.01)).simulation.eps_g
    assert np.array_equal(errors[:, :101].T, torch.load(source)["values"]["eps_g"])
    assert (errors[:, -1] < errors[:, 100]).all()


def own_rule(folder, kappa=0.5, callbacks=()):
    """It left `fit-v1/margin.pt` and `fit-v2/margin.pt`, which stop at t = 1."""
    teacher, student = to.Teacher(24), to.Student(24)
    teacher.weight.copy_(torch.eye(24)[:1])
    student.weight.data = torch.eye(24)[1:2].clone()
    options = {"seed": 7, "log_dir": folder, "resume": True, "callbacks": callbacks}
    return to.Trainer(student, teacher, Margin(0.5, kappa), theory=None, **options).fit(2, times=5)


@pytest.mark.parametrize("version", ["fit-v1", "fit-v2"])
def test_a_users_rule_resumes_unless_it_was_changed(version, tmp_path):
    shutil.copy(FIXTURES / version / "margin.pt", tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match=r"kappa=0\.5"):
        own_rule(tmp_path, kappa=0.6)
    errors = own_rule(tmp_path).simulation.eps_g
    np.testing.assert_allclose(errors, own_rule(tmp_path / "whole").simulation.eps_g, rtol=1e-4)


def test_pickles_of_the_first_release_load_and_train(old_random_numbers):
    """Modules, their state dicts, a wrapped rule, and the result of training copies of them."""
    stored = pickle.loads((FIXTURES / "pickles-v1.pkl").read_bytes())
    student = to.Student(24, 2, activation="erf", readout="sum")
    student.load_state_dict(stored["state_dict"])
    assert torch.equal(student.weight, stored["student"].weight)
    assert stored["rule"] == to.WeightDecay(to.GradientRule(0.5), 0.1)
    trainer = to.Trainer(stored["student"], stored["teachers"], stored["rule"], seed=7)
    result = trainer.fit(1, times=3)
    np.testing.assert_allclose(result.simulation.Q, stored["result"].simulation.Q, rtol=1e-4)
    np.testing.assert_allclose(result.theory.eps_g, stored["result"].theory.eps_g, rtol=1e-3)


def resumed(case, version, folder):
    """The stored points as `[replica, t, ...]`, and the whole run."""
    source = FIXTURES / version / f"{case.__name__}.pt"
    shutil.copy(source, folder / "checkpoint.pt")
    points = {k: v.transpose(0, 1).numpy() for k, v in torch.load(source)["values"].items()}
    return points, stored_runs.run(case, folder).simulation


def test_old_errors_go_on_under_their_present_name_and_meaning(tmp_path_factory):
    stored, ours = resumed(stored_runs.classifier, "fit-v2", tmp_path_factory.mktemp("run"))
    np.testing.assert_allclose(ours.eps_g, np.arccos(ours.R_J) / np.pi, rtol=1e-6)
    assert np.array_equal(ours.R_J[:, :3], stored["R_J"])
    stored, ours = resumed(stored_runs.data, "fit-v2", tmp_path_factory.mktemp("run"))
    assert np.array_equal(ours.eps_train[:, :3], stored["eps_test"]) and "eps_test" not in ours


@pytest.mark.filterwarnings("ignore:The student's length is beyond")
@pytest.mark.parametrize("version", ["fit-v2", "fit-v3"])
def test_a_held_row_keeps_its_direction_and_any_known_length(version, tmp_path):
    stored, ours = resumed(stored_runs.held, version, tmp_path)
    assert np.array_equal(ours.Q[:, :3], stored["Q"])
    np.testing.assert_allclose(ours.R_J, 0.6, rtol=1e-6)
    lengths = 0.5 ** np.array([720, 960]) * (np.nan if version == "fit-v2" else 1)
    np.testing.assert_allclose(ours.l[0, 3:], lengths, rtol=1e-6)


@pytest.mark.parametrize("version", ["fit-v2", "fit-v3"])
def test_learners_that_were_stored_as_diverged_stay_so(version, tmp_path):
    with pytest.warns(to.DivergenceWarning):
        stored, ours = resumed(stored_runs.diverged, version, tmp_path)
    assert np.array_equal(ours.eps_g[:, :3], stored["eps_g"], equal_nan=True)
    assert ours.eps_g[:, -1].notnull().values.tolist() == [[False, version == "fit-v3"]] * 2
