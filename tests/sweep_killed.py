"""Ends a sweep again and again by a signal, and resumes it. Run as `script FOLDER`.

Each attempt is a fork, which saves importing torch. A moment is a count of file operations.
"""

import itertools
import json
import os
import random
import signal
import sys
from pathlib import Path

import tensorboard.plugins.hparams.metadata  # noqa: F401  (imported once, not in each fork)
import torch
from sweep_cases import AtEachPoint, build

import torchonline as to
from torchonline.results import events  # noqa: F401
from torchonline.sweeps import job, store
from torchonline.training import loop

GRID = {"eta": [0.2, 0.5], "count": [1, 3]}


def run(folder, action=lambda event: None):
    def make(eta, count):
        return build(eta, count, callbacks=[AtEachPoint(action)])

    to.sweep(make, GRID, t_max=3, times=7, log_dir=folder, resume=True)


def in_a_fork(work):
    if (child := os.fork()) == 0:
        work()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed_at(moment, folder):
    operations = itertools.count()

    def count(event, arguments):
        is_ours = event in ("open", "os.rename", "os.remove") and str(folder) in str(arguments[0])
        is_reading = event == "open" and arguments[2] & os.O_ACCMODE == os.O_RDONLY
        if is_ours and not is_reading and next(operations) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    loop.CHECKPOINT_SECONDS = 0
    sys.addaudithook(count)
    run(folder)


def terminated_halfway(folder):
    cancelled, controlled = [], job.controlled

    def noting_the_event(trainer, config, control):
        cancelled.append(control.cancelled)
        return controlled(trainer, config, control)

    def make(eta, count):
        def terminate(event):
            if eta == 0.5 and event.t == 1.5:
                os.kill(os.getpid(), signal.SIGTERM)
                cancelled[-1].wait(60)

        return build(eta, count, callbacks=[AtEachPoint(terminate)])

    job.controlled = noting_the_event
    torch.set_num_threads(1)
    to.sweep(make, GRID, t_max=3, times=7, log_dir=folder)


if __name__ == "__main__":
    root, moments = Path(sys.argv[1]), random.Random(0)
    torch.set_num_threads(2)
    store._MOST_CURVES_DRAWN = 0
    run(root / "unbroken")
    codes = []
    while 0 not in codes and len(codes) < 100:
        moment = moments.randrange(100)
        codes.append(in_a_fork(lambda: killed_at(moment, root / "killed")))  # noqa: B023
    terminated = in_a_fork(lambda: terminated_halfway(root / "terminated"))
    print(json.dumps({"killed": codes, "terminated": terminated}))
