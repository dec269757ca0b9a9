"""A user's script: its rule and its build live in __main__. Run as `script FOLDER EXECUTOR...`."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

import torchonline as to
from torchonline.sweeps import store


@dataclass(frozen=True)
class Perceptron(to.Rule):
    eta: float

    def modulation(self, s):
        return self.eta * s.target * (s.target * s.field <= 0)


def keep_workers_out_of(logs):
    def refuse(event, arguments):
        if event in ("open", "os.mkdir") and str(arguments[0]).startswith(str(logs)):
            raise PermissionError(f"a worker touched {arguments[0]}")

    sys.addaudithook(refuse)


def builder(folder, kills_a_worker):
    client = os.getpid()

    def build(eta, rule):
        if os.getpid() != client:
            keep_workers_out_of(folder / "logs")
            if kills_a_worker and eta == 0.4:
                with suppress(FileExistsError):
                    (folder / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
        torch.randn(200_000).sum()  # large enough for OpenMP
        teacher = to.Teacher(30)
        return to.Trainer(to.Student(30), teacher, rule(eta), replicas=4, theory=None)

    return build


@contextmanager
def executor_named(name):
    if name == "default":
        yield None
    elif name == "dask":
        import dask
        from distributed import Client, LocalCluster

        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
        cluster = LocalCluster(
            n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        )  # fmt: skip
        with cluster, Client(cluster) as client:
            yield client.get_executor()
    else:
        workers = 2 if name == "fork" else 1
        with ProcessPoolExecutor(workers, multiprocessing.get_context(name)) as pool:
            yield pool


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.set_default_dtype(torch.float64)  # which a fresh worker does not know of
    torch.set_num_threads(2)
    store._MOST_CURVES_DRAWN = 0
    # Its workers are as new as spawned ones, but share one slow import.
    multiprocessing.set_forkserver_preload(["torchonline", "torch._dynamo", "distributed"])
    for name in sys.argv[2:]:
        torch.randn(200_000).sum()  # a child forked after this hangs if it enters OpenMP
        with executor_named(name) as executor:
            to.sweep(
                builder(folder, kills_a_worker=name == "dask"),
                {"eta": [0.1, 0.2, 0.4, 0.8], "rule": [Perceptron, to.PerceptronRule]},
                t_max=2, times=5, seed=3, executor=executor, log_dir=folder / "logs" / name,
            )  # fmt: skip
            to.load(folder / "logs" / name)  # while a Dask client is open
