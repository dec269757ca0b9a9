"""One combination of features, run by the library and by the plain simulator."""

from dataclasses import dataclass, replace

import numpy as np
import plain_simulator as plain
import torch
from features import MEMBERS, episode_length
from torch import nn

import torchonline as to

FACTORS = {None: None, "falling": lambda t: 2 / (1 + 8 * t), "step": lambda t: 1 - 0.7 * (t > 0.73)}
TUTORS = {None: {}, "one": {"b": ["a"]}, "mutual": {"a": ["b"], "b": ["a"]}}
TUTORS["in turn"] = {"c": ["a", "b"]}


@dataclass(frozen=True)
class Margin(to.Rule):
    eta: float

    def modulation(self, s):
        return self.eta * s.target * (s.target * s.field <= 0.5 * s.Q.sqrt())


@dataclass(frozen=True)
class Mistake(to.Rule):
    eta: float

    def modulation(self, s):
        return self.eta * (s.target - s.output) / 2


@dataclass(frozen=True)
class Cautious(to.StatefulRule):
    """Hebbian, at a rate that follows the share of recent mistakes."""

    eta: float

    def initial_state(self, units):
        return torch.ones(1)

    def step(self, s, state):
        mistakes = (s.target * s.field <= 0).double().mean(-1, keepdim=True)
        return self.eta * s.target * state, 0.7 * state + 0.3 * mistakes


class Additions:
    """What `plain.Rule` describes beyond the rule `self.inner`, for the options `self.twin`."""

    def mask(self, s):
        return 2.0 * (s.rand(s.field.shape[-1], "mask") < 0.5) if self.twin.drops_out else 1.0

    def adjusted(self, s, f):
        if self.twin.reads_overlaps:
            f = f * (0.5 + (s.Q_matrix.tril().sum(-1) - 1).tanh() ** 2)
        if self.twin.is_adaptive:
            f = f * (1 + 0.5 * (s.state[..., :1] - s.state[..., 1:]).tanh())
        if self.twin.length:
            agrees = (s.target * s.output > 0).double().mean(-1, keepdim=True)
            f = f * (1.5 - agrees.cumprod(-2).flip(-2))
        return f * self.mask(s)

    def shrinkage(self, s):
        return 0.6 * (1 - self.mask(s)) if self.twin.drops_out else 0.0

    def mixing(self, s):
        if not self.twin.mixes:
            return 0.0
        products = s.field.tanh()[..., :, None] * s.field.tanh()[..., None, :]
        A = 1.2 * torch.ones_like(products).triu(1) - 0.8 * products.tril()
        return A - 0.4 * s.Q_matrix.tanh() if self.twin.reads_overlaps else A

    def readout_change(self, s):
        return self.inner.readout_change(s)


@dataclass(frozen=True)
class Extended(Additions, to.Rule):
    inner: to.Rule
    twin: plain.Rule

    def modulation(self, s):
        return self.adjusted(s, self.inner.modulation(s))


class Adaptive(Extended):
    def initial_state(self, units):
        return torch.linspace(1.0, 0.2, 1 + units)

    def state_change(self, s):
        error = (s.target - s.output).tanh().square().mean(-1, keepdim=True)
        return torch.cat([error, self.mask(s) * s.field.tanh().abs()], -1) - 0.7 * s.state


class InEpisodes(Extended, to.EpisodeRule):
    length = property(lambda self: self.twin.length)


class AdaptiveInEpisodes(Adaptive, InEpisodes):
    pass


@dataclass(frozen=True)
class ExtendedStateful(Additions, to.StatefulRule):
    inner: to.StatefulRule
    twin: plain.Rule

    def initial_state(self, units):
        return self.inner.initial_state(units)

    def step(self, s, state):
        f, state = self.inner.step(s, state)
        return self.adjusted(s, f), state


def extended(rule, twin):
    if not (twin.reads_overlaps or twin.mixes or twin.drops_out or twin.is_adaptive or twin.length):
        return rule
    if isinstance(rule, to.StatefulRule):
        return ExtendedStateful(rule, twin)
    kinds = [Adaptive, AdaptiveInEpisodes] if twin.is_adaptive else [Extended, InEpisodes]
    return kinds[twin.length > 0](rule, twin)


def log_cosh(output, target):
    return (output - target).cosh().log().sum(-1)


RULES = {  # the library's for a plain one, and a rate that is stable at these sizes
    "hebbian": (lambda r: to.Hebbian(r.eta), 0.8),
    "perceptron": (lambda r: to.PerceptronRule(r.eta), 1.0),
    "adatron": (lambda r: to.AdaTron(r.eta), 0.8),
    "margin": (lambda r: Margin(r.eta), 1.0),
    "mistake": (lambda r: Mistake(r.eta), 1.0),
    "cautious": (lambda r: Cautious(r.eta), 1.0),
    "gradient": (lambda r: to.GradientRule(r.eta, readout_eta=r.readout_eta), 0.3),
    "log cosh": (lambda r: to.GradientRule(r.eta, readout_eta=r.readout_eta, loss=log_cosh), 0.6),
    "snp": (lambda r: to.SNP(r.eta, 0.1), 0.1),
    "dnp": (lambda r: to.DNP(r.eta, 0.1, gamma=2.0), 0.08),
}


def make_rule(c, scale, index):
    """Here and below, the library's object and the plain one."""
    make, eta = RULES[c.rule]
    readout_eta = 0.25 * (c.readout == "trained")
    twin = plain.Rule(
        c.rule, scale * eta, readout_eta, c.decay, FACTORS[c.schedule], c.beta, c.average_rate
    )
    added = {x: getattr(c, x) for x in ("is_adaptive", "reads_overlaps", "mixes", "drops_out")}
    twin = replace(twin, length=episode_length(c, index), **added)
    rule = extended(make(twin), twin)
    for wrapper, argument in (
        (to.WeightDecay, twin.decay),
        (to.Momentum, twin.beta),
        (to.Scheduled, twin.factor),
        (to.Averaged, twin.average_rate),
    ):
        rule = wrapper(rule, argument) if argument else rule
    return rule, twin


def make_network(kind, c, rng, units, towards=0.0, **options):
    """Its units have unequal lengths, and lean towards one another."""
    weight = (rng.standard_normal((units, c.size)) + rng.normal(0, 0.5, c.size)) / c.size**0.5
    weight += towards
    weight *= rng.uniform(0.6, 1.3, (units, 1)) / np.linalg.norm(weight, axis=1, keepdims=True)
    readout = rng.uniform(0.4, 1, units) if c.readout else None
    top = {"activation": torch.tanh if c.activation == "tanh" else c.activation, "readout": readout}
    if c.activation == "head":
        layers = nn.Linear(units, 2), nn.Tanh(), nn.Linear(2, 1, bias=False)
        top, readout = {"head": nn.Sequential(*layers)}, rng.uniform(-0.5, 1.2, 2 * units + 4)
        nn.utils.vector_to_parameters(torch.tensor(readout), top["head"].parameters())
    module = kind(c.size, units, dtype=torch.float64, **top, **options)
    module.weight.data.copy_(torch.from_numpy(weight))
    readout = None if readout is None else readout[None]
    return module, plain.Network(weight[None], c.activation, readout, **options)


def make_task(c, rng):
    if c.task == "clusters":
        labels = rng.choice([-1.0, 1.0], (3, 1 if c.readout else c.units))
        labels[1] = -labels[0]
        means = rng.standard_normal((3, c.size)) / c.size**0.5
        twin = plain.Clusters(means, labels, np.array([5.0, 2, 1]), np.array([0.3, 1.2, 0.7]))
        return to.Clusters(**vars(twin)), twin
    noise = {"noise_var": c.teacher_noise, "flip_prob": c.flip_prob}
    if c.task in ("teacher", "drifting"):
        drift = 1.5 * (c.task == "drifting")
        teacher, twin = make_network(to.Teacher, c, rng, c.units, drift=drift, **noise)
        return teacher, plain.Teachers(twin)
    truth, twin = make_network(to.Teacher, c, rng, c.units)
    cosines = rng.uniform(0.3, 0.9, MEMBERS[c.task])
    order = "random" if c.task == "shuffled" else "cyclic"
    teachers = to.EnsembleTeachers(truth, len(cosines), cosines, order=order, **noise)
    members = replace(twin, weight=teachers.weight.detach().numpy().copy(), **noise)
    return teachers, plain.Teachers(twin, members, order == "random")


def make_inputs(c, rng):
    size, white = c.size, np.eye(c.size)
    if c.inputs == "binary":
        twin = plain.Inputs(
            lambda rng, shape: rng.choice([-1.0, 1.0], (*shape, size)), white, False
        )
        return "binary", twin
    if c.inputs == "data":
        data = rng.uniform(-1, 1.5, (11, size))
        return data, plain.Inputs(lambda rng, shape: rng.choice(data, shape), white, False)
    if c.inputs.endswith(" set"):
        order = c.inputs.split()[0]
        twin = plain.Inputs(lambda rng, shape: rng.standard_normal((*shape, size)), white)
        return to.TrainingSet(7, order=order), replace(twin, set_size=7, order=order)
    root = {
        "gaussian": white,
        "two levels": np.diag(np.where(np.arange(size) % 3, 0.4, 2.0) ** 0.5),
        "singular matrix": rng.standard_normal((size, size)) * (np.arange(size) > 0) / size**0.5,
    }[c.inputs]
    twin = plain.Inputs(lambda rng, shape: rng.standard_normal((*shape, size)) @ root.T, root)
    return "gaussian" if c.inputs == "gaussian" else to.GaussianInputs(root @ root.T), twin


def make_student(c, rng, index, task):
    """With the starts of its plain replicas."""
    units = c.units + (c.other_width and index == 0)
    target = task.means if isinstance(task, plain.Clusters) else task.truth.weight[0]
    options = {"noise_var": c.student_noise, "spherical": c.spherical}
    student, twin = make_network(to.Student, c, rng, units, 0.3 * target[0], **options)
    shape = (c.replicas, units, c.size)
    if c.starts == "random":
        twin.weight = np.linalg.cholesky(twin.weight @ twin.weight.mT) @ plain.random_rows(
            rng, shape
        )
    else:
        twin.weight = twin.weight + rng.normal(0, 0.3 * (c.starts == "given") / c.size**0.5, shape)
    if twin.readout is not None:
        twin.readout = twin.readout.repeat(c.replicas, 0)
    return student, twin


def run(c, seed):
    """The library's result, and what the plain simulator measures at each of its times."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    (teacher, task), (inputs, plain_inputs) = make_task(c, rng), make_inputs(c, rng)
    watched, plain_watched = (
        make_network(to.Teacher, c, rng, c.units) if c.watches else (None, None)
    )
    students, rules, learners = {}, {}, {}
    for index, name in enumerate("abc"[: c.learners]):
        students[name], twin = make_student(c, rng, index, task)
        learners[name] = plain.Learner(twin, TUTORS[c.tutors].get(name, []))
        rules[name], plain_rule = make_rule(c, 1 - 0.3 * index, index)
        learners[name].take(plain_rule)
    starts = {name: learner.student.weight.copy() for name, learner in learners.items()}

    def each(by_name):
        return by_name if c.learners > 1 else by_name["a"]

    simulator = plain.Simulator(learners, task, plain_inputs, c.batch_size, c.replicas, rng)
    trainer = to.Trainer(
        each(students),
        teacher,
        each(rules),
        replicas=c.replicas,
        engine=c.path[0],
        backend=c.path[1],
        theory=None,
        inputs=inputs,
        test_size=8,
        errors={"eps_abs": lambda o, t: (o - t).abs().sum(-1)} if c.has_errors else None,
        watch={"other": watched} if c.watches else None,
        starts=each(starts) if c.starts == "given" else c.starts,
        batch_size=c.batch_size,
        learns_from=TUTORS[c.tutors] or None,
        vote=list(students) if c.votes else None,
    )
    measured = []

    def fit(*times, **changes):
        for t in times:
            while simulator.seen < round(t * c.size):
                simulator.step()
            measured.append(simulator.measure(c.votes, plain_watched, c.has_errors))
        return trainer.fit(times[-1], times=times, **changes)

    result, changes = fit(0.55, 1.63), {}
    if c.later_fit == "teacher":
        changes["teacher"], simulator.task = make_task(c, rng)
        for learner in learners.values():
            if c.readout and c.task != "clusters" and not learner.tutors:  # it has another readout
                learner.drop_episode()
    if c.later_fit == "rule":
        rule, plain_rule = make_rule(c, 0.5, 0)
        changes["rule"] = each({"a": rule})
        learners["a"].take(plain_rule)
    if c.later_fit == "no tutors":
        changes["learns_from"] = {}
        for learner in (learner for learner in learners.values() if learner.tutors):
            learner.tutors = []
            learner.drop_episode()
    return (fit(2.6, **changes) if c.later_fit else result), measured
