import json
import signal
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
from problems import assert_mean, fit, read_scalars, single

import torchonline as to
from torchonline.cli import main


def test_the_demo_runs_both_papers(tmp_path, capsys):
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


def test_the_board_serves_every_point_on_loopback(tmp_path):
    fit(single(), to.Hebbian(1.0), 2, 1501, theory="auto", log_dir=tmp_path / "run")
    command = [sys.executable, "-m", "torchonline", "board", str(tmp_path), "--port", "0"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as board:
        try:
            address, ending = board.stdout.readline().split()[3].split("?")
            assert address.startswith("http://127.0.0.1:") and ending == "smoothing=0#timeseries"
            counts = []
            for _ in range(300):  # it loads in the background
                time.sleep(0.1)
                if len(json.load(direct.open(f"{address}data/plugin/scalars/tags"))) == 2:
                    query = f"{address}data/plugin/scalars/scalars?tag=eps_g&run=run/"
                    counts = [
                        len(json.load(direct.open(query + run))) for run in ("theory", "simulation")
                    ]
                if counts == [1501, 1501]:
                    break
            assert counts == [1501, 1501]
            board.send_signal(signal.SIGINT)
            assert board.wait(timeout=60) == 130
        finally:
            board.kill()
