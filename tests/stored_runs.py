"""The runs that left `fixtures/fit-v*/<name>.pt`, where they were stopped halfway."""

import torch

import torchonline as to

N = 12


def modules(*names, **options):
    """Their weights need no generator."""
    teacher = to.Teacher(N, dtype=torch.float64, **options)
    teacher.weight.copy_(torch.eye(N)[:1])
    shape = {"activation": teacher.activation, "dtype": torch.float64}
    students = {name: to.Student(N, **shape) for name in names or [None]}
    for index, student in enumerate(students.values()):
        student.weight.data = (0.6 * torch.eye(N)[:1] + 0.8 * torch.eye(N)[1 + index]).double()
    return students if names else students[None], teacher


def classifier():
    return (*modules(activation=torch.sign), to.Hebbian(1.0)), {}, 4


def data():
    rows = torch.arange(5.0 * N).square().sin().reshape(5, N)
    return (*modules(), to.PerceptronRule(1.0)), {"inputs": rows, "test_size": 20}, 4


def held():
    return (*modules(), to.WeightDecay(to.Hebbian(0.0), N / 2)), {}, 80


def diverged():
    rules = {"bad": to.GradientRule(10.0), "stable": to.GradientRule(0.5)}
    return (*modules(*rules, activation="linear"), rules), {}, 20


def run(case, folder, callbacks=()):
    given, options, t_max = case()
    options |= {"log_dir": folder, "resume": True, "callbacks": callbacks}
    return to.Trainer(*given, replicas=2, seed=7, theory=None, **options).fit(t_max, times=5)
