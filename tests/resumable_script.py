"""A script as a user would write it for a machine that may be taken away."""

import sys

import torch

import torchonline as to


def run(folder, callbacks=(), end=3000):
    torch.manual_seed(0)
    first, second = to.Teacher(500), to.Teacher(500)
    trainer = to.Trainer(
        to.Student(500), first, to.PerceptronRule(1.0), replicas=16, theory=None,
        log_dir=folder, resume=True, callbacks=callbacks,
    )  # fmt: skip
    trainer.fit(1000, times=41)
    return trainer.fit(end, times=81, teacher=second), trainer.student


class Announce(to.Callback):
    def on_point(self, event):
        print(event.t, flush=True)


def main(folder, end):
    to.training.loop.CHECKPOINT_SECONDS = 0.02
    run(folder, [Announce()], end)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
