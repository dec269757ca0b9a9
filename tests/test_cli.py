import importlib
import json
import os
import shutil
import signal
import sys
import time
import urllib.parse
import urllib.request

import pytest
import torch
from problems import assert_mean, fit, forked, read_scalars, single

import torchonline as to
from torchonline.cli import board, main


def test_the_demo_runs_both_papers(tmp_path, capsys, without_pictures):
    assert main(["demo", "--log-dir", str(tmp_path / "my runs")]) == 0
    printed = capsys.readouterr().out
    assert f"torchonline board '{tmp_path / 'my runs'}'" in printed
    for name in ("utsumi-perceptron", "utsumi-hebbian", "hara-snp", "hara-dnp"):
        result = to.load(tmp_path / "my runs" / name)
        assert_mean(result.simulation.eps_g[:, [20, -1]], result.theory.eps_g[[20, -1]])
        assert (
            f"{result.simulation.eps_g[:, -1].mean():.5f}" in printed.split(name)[1].splitlines()[0]
        )
        assert len(read_scalars(result.log_dir / "theory")["eps_g"]) == 201


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--device", "cuda"], "CUDA is not available"),
        (["demo", "--device", "gpu"], "'cpu', 'cuda'"),
        (["board"], "there is no folder runs"),
    ],
)
def test_a_failure_is_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(arguments) == 1
    printed = capsys.readouterr()
    assert message in printed.err and (printed.out + printed.err).count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_the_printed_command_is_quoted_for_windows(monkeypatch, capsys):
    monkeypatch.setattr("torchonline.cli.run_demo", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        for folder in (r"C:\runs", r"C:\R&D\my runs"):
            main(["demo", "--log-dir", folder])
    printed = capsys.readouterr().out
    assert "board C:\\runs\n" in printed and 'board "C:\\R&D\\my runs"\n' in printed


def test_the_board_waits_in_a_sleep_which_windows_can_interrupt(tmp_path, monkeypatch):
    def press_ctrl_c(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr("torchonline.cli.board._launch", lambda *_: "http://127.0.0.1:1/")
    monkeypatch.setattr("threading.Event.wait", lambda *_: pytest.fail("Windows would hang"))
    monkeypatch.setattr(time, "sleep", press_ctrl_c)
    assert main(["board", str(tmp_path)]) == 130


def test_a_tensorboard_that_cannot_start_names_the_fix(tmp_path, monkeypatch, capsys):
    program = importlib.import_module("tensorboard.program")  # not the package's lazy stand-in
    monkeypatch.setattr(program, "TensorBoard", lambda _: __import__("no_pkg_resources"))
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it serves"))
    assert main(["board", str(tmp_path)]) == 1
    assert "pip install --upgrade tensorboard" in capsys.readouterr().err


def test_the_board_opens_on_its_own_tab_and_follows_its_runs(
    tmp_path, monkeypatch, without_pictures
):
    def train(folder, t_max, times):
        torch.manual_seed(0)
        options = {"theory": "auto", "replicas": 2, "log_dir": folder, "resume": True}
        return fit(single(), to.Hebbian(1.0), t_max, times, **options)

    def wait_for(result):
        expected = [round(1000 * t) for t in result.simulation.t.values]
        for _ in range(600):  # it loads in the background
            time.sleep(0.1)
            if len(get("plugin/scalars/tags")) == 2:
                route = "plugin/scalars/scalars?tag=eps_g&run=run/"
                runs = [get(route + run) for run in ("theory", "simulation")]
                if all([step for _, step, _ in points] == expected for points in runs):
                    return
        pytest.fail(f"the board never showed the run to t = {expected[-1] / 1000}")

    def get(route):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return json.load(direct.open(f"{address}data/{route}"))
        except urllib.error.HTTPError:  # between the old points and the new
            return []

    folder = tmp_path / "runs" / "run"
    first = train(folder, 2, 1501)
    monkeypatch.setattr(board, "_FLAGS", [*board._FLAGS, "--reload_interval=0.2"])
    with forked(main, ["board", str(folder.parent), "--port", "0"]) as (server, lines):
        address, ending = lines.readline().split()[3].split("?")
        assert address.startswith("http://127.0.0.1:")
        assert ending == "smoothing=0"
        wait_for(first)
        assert next(iter(get("plugins_listing"))) == "torchonline"  # TensorBoard opens the first
        before = get("plugin/torchonline/page")

        wait_for(train(folder, 3, 4))
        after = get("plugin/torchonline/page")
        assert "<b>run</b>: eps_g" in after["html"]
        assert after["pictures"][0] not in before["pictures"]
        # Deleted and run again, with no reload in between that would see the folder gone.
        again = train(tmp_path / "again", 1, 3)
        for path in list(folder.rglob("events.*")):
            path.unlink()
        shutil.copytree(again.log_dir, folder, dirs_exist_ok=True)
        wait_for(again)
        os.kill(server.pid, signal.SIGINT)
        server.join(60)
        assert server.exitcode == 130
