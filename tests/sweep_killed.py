"""Ends a sweep again and again by a signal, and resumes it.

Each attempt is a fork, which saves importing torch. A moment is a count of file operations.
"""

import itertools
import multiprocessing
import os
import random
import signal
import sys

import torch
from sweep_cases import AtEachPoint, build

import torchonline as to
from torchonline.sweeps import job
from torchonline.training import loop

GRID = {"eta": [0.2, 0.5], "count": [1, 3]}


def run(folder, action=lambda event: None):
    def make(eta, count):
        return build(eta, count, callbacks=[AtEachPoint(action)])

    to.sweep(make, GRID, t_max=3, times=7, log_dir=folder, resume=True)


def in_a_fork(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join()
    return process.exitcode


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


def run_all(root):
    """Returns the exit codes of the killed attempts, and that of the terminated one."""
    moments, codes = random.Random(0), []
    torch.set_num_threads(2)
    run(root / "unbroken")
    while 0 not in codes and len(codes) < 100:
        codes.append(in_a_fork(killed_at, moments.randrange(100), root / "killed"))
    return codes, in_a_fork(terminated_halfway, root / "terminated")
