"""On-line learning in plain NumPy, written from the manual. It imports nothing from torchonline.

Every replica holds real weight vectors and sees real inputs. The first axis is the replica's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import erf

ACTIVATIONS = {  # each with its slope
    "sign": (lambda u: np.where(u >= 0, 1.0, -1.0), np.zeros_like),
    "linear": (lambda u: u, np.ones_like),
    "erf": (lambda u: erf(u / 2**0.5), lambda u: (2 / np.pi) ** 0.5 * np.exp(-u * u / 2)),
    "relu": (lambda u: np.maximum(u, 0), lambda u: 1.0 * (u >= 0)),
    "tanh": (np.tanh, lambda u: 1 - np.tanh(u) ** 2),
}


@dataclass
class Network:
    weight: np.ndarray  # [replicas or 1, units, N]
    activation: str  # or "head", for the output v · tanh(A u + b) with two hidden units
    readout: np.ndarray | None = None  # [replicas or 1, units], or A, b and v of a head
    noise_var: float = 0.0
    flip_prob: float = 0.0
    spherical: bool = False
    drift: float = 0.0

    @property
    def is_classifier(self):
        return self.activation == "sign" and self.readout is None

    def fields(self, x):
        """`[replicas, inputs, units]`, for x of the shape `[replicas, inputs, N]`."""
        return x @ self.weight.mT

    def layers(self, fields):
        """A head's A, v and hidden values."""
        A, b, v = np.split(self.readout[:, None], [-4, -2], -1)
        A = A.reshape(len(A), 2, -1)
        return A, v, np.tanh(fields @ A.mT + b)

    def slopes(self, fields):
        """Of the output, by the fields and by the readout."""
        if self.activation != "head":
            hidden, slope = (function(fields) for function in ACTIVATIONS[self.activation])
            return slope * (1 if self.readout is None else self.readout[:, None]), hidden
        A, v, hidden = self.layers(fields)
        by_b = v * (1 - hidden**2)
        by_A = (by_b[..., None] * fields[..., None, :]).reshape(*fields.shape[:2], -1)
        return by_b @ A, np.concatenate([by_A, by_b, hidden], -1)

    def respond(self, fields):
        if self.activation == "head":
            _, v, hidden = self.layers(fields)
            return hidden @ v.mT
        hidden = ACTIVATIONS[self.activation][0](fields)
        return hidden if self.readout is None else hidden @ self.readout[..., None]

    def noisy(self, fields, rng):
        def with_noise(x):
            return x + rng.normal(0, self.noise_var**0.5, x.shape) if self.noise_var else x

        if not self.is_classifier:
            return with_noise(self.respond(fields))
        answer = self.respond(with_noise(fields))
        is_flipped = self.flip_prob and rng.random(answer.shape) < self.flip_prob
        return np.where(is_flipped, -answer, answer)


@dataclass
class Teachers:
    truth: Network
    members: Network | None = None  # its first axis counts them
    in_random_order: bool = False


@dataclass
class Clusters:
    means: np.ndarray
    labels: np.ndarray
    priors: np.ndarray
    variances: np.ndarray


@dataclass
class Inputs:
    draw: Callable  # (rng, shape) -> x
    root: np.ndarray  # A in Σ = A Aᵀ; R and Q are those of the rows W A
    is_gaussian: bool = True
    set_size: int = 0  # of a training set
    order: str = "random"


@dataclass
class Signals:
    """What a rule sees. Its arrays are `[replicas, 1, ...]`."""

    student: Network
    field: np.ndarray
    output: np.ndarray
    target: np.ndarray
    Q_matrix: np.ndarray  # [replicas, units, units]
    state: np.ndarray  # a rule may write into it
    rng: np.random.Generator


DESCENTS = {"gradient": lambda gap: gap, "log cosh": np.tanh}  # −∂loss/∂output, by target − output


def gradients(s, name):
    return [DESCENTS[name](s.target - s.output) * x for x in s.student.slopes(s.field)]


def node_perturbation(s, variance, gamma):
    def error(fields):  # both trials share the output's noise
        output = s.student.respond(fields) + s.output - s.student.respond(s.field)
        return 0.5 * ((s.target - output) ** 2).sum(-1, keepdims=True)

    xi, zeta = (s.rng.normal(0, v**0.5, s.field.shape) for v in (variance, gamma * variance))
    return -(error(s.field + xi) - error(s.field + zeta)) * xi / variance


def cautious(s):
    f = s.target * s.state
    s.state[:] = 0.7 * s.state + 0.3 * (s.target * s.field <= 0).mean(-1, keepdims=True)
    return f


MODULATIONS = {  # f for η = 1
    "hebbian": lambda s: s.target,
    "perceptron": lambda s: s.target * (s.target * s.field <= 0),
    "adatron": lambda s: -s.field * (s.target * s.field <= 0),
    "margin": lambda s: (
        s.target * (s.target * s.field <= 0.5 * np.sqrt(s.Q_matrix.diagonal(0, 1, 2))[:, None])
    ),
    "mistake": lambda s: (s.target - s.output) / 2,
    "cautious": cautious,
    **{name: lambda s, name=name: gradients(s, name)[0] for name in DESCENTS},
    "snp": lambda s: node_perturbation(s, 0.1, 0.0),
    "dnp": lambda s: node_perturbation(s, 0.1, 2.0),
}


@dataclass
class Rule:
    name: str
    eta: float
    readout_eta: float = 0.0
    decay: float = 0.0
    factor: Callable | None = None  # of time
    beta: float = 0.0
    average_rate: float = 0.0
    is_adaptive: bool = False  # two kinds of slow variable set each unit's rate
    reads_overlaps: bool = False  # the units' overlaps act on f, and on any mixing
    mixes: bool = False
    drops_out: bool = False  # one random mask acts on f, the shrinkage and the slow variables
    length: int = 0  # of an episode, whose agreements with the labels weight each example's f


@dataclass
class Learner:
    student: Network
    tutors: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.lengths = np.linalg.norm(self.student.weight, axis=-1, keepdims=True)
        self.changes, self.agreements = [], []  # of each example of the batch or episode
        self.readout_change = self.shrinkage = self.mixing = 0.0  # the sums over them

    def take(self, rule):
        """A new rule starts its state, velocity, average and episode afresh."""
        self.rule, self.velocity, self.average = rule, 0.0, self.student.weight.copy()
        replicas, units, _ = self.average.shape
        self.state = np.ones((replicas, 1, 1))
        self.slow, self.slow_change = np.tile(np.linspace(1, 0.2, 1 + units), (replicas, 1)), 0.0
        self.drop_episode()

    def drop_episode(self):
        if self.rule.length:
            self.forget_sums()

    def forget_sums(self):
        self.changes, self.agreements = [], []
        self.readout_change = self.shrinkage = self.mixing = self.slow_change = 0.0

    def gather(self, s, x, t):
        rule, size, u = self.rule, x.shape[-1], np.tanh(s.field[:, 0])
        scale = (1 if rule.factor is None else rule.factor(t)) / size
        mask = 2.0 * s.rng.integers(2, size=u.shape) if rule.drops_out else np.ones_like(u)
        f = rule.eta * MODULATIONS[rule.name](s)[:, 0] * mask
        if rule.reads_overlaps:
            f *= 0.5 + np.tanh(np.tril(s.Q_matrix).sum(-1) - 1) ** 2
        if rule.is_adaptive:
            f *= 1 + 0.5 * np.tanh(self.slow[:, :1] - self.slow[:, 1:])
            error = (np.tanh(s.target - s.output) ** 2).mean(-1)
            self.slow_change += (np.hstack([error, mask * abs(u)]) - 0.7 * self.slow) / size
        if rule.mixes:
            is_above = np.triu(np.ones(s.Q_matrix.shape[1:], bool), 1)
            A = np.where(is_above, 1.2, -0.8 * u[:, :, None] * u[:, None])
            self.mixing += (A - 0.4 * rule.reads_overlaps * np.tanh(s.Q_matrix)) / size
        self.changes.append(scale * f[..., None] * x)
        self.agreements.append((s.target * s.output > 0).mean(-1, keepdims=True))
        self.shrinkage += (rule.decay + 0.6 * (1 - mask[..., None])) / size
        if rule.readout_eta:
            self.readout_change += scale * rule.readout_eta * gradients(s, rule.name)[1][:, 0]

    def end_batch(self, examples):
        student, rule, changes = self.student, self.rule, self.changes
        if rule.length:
            rewards = 1.5 - np.cumprod(self.agreements, 0)[::-1]
            changes = [reward * change for reward, change in zip(rewards, changes, strict=True)]
        share = 1 - (1 - rule.average_rate / student.weight.shape[-1]) ** examples
        self.average += share * (student.weight - self.average)
        self.velocity = rule.beta * self.velocity + sum(changes)
        mixed = self.mixing @ student.weight if rule.mixes else 0.0
        student.weight = (1 - self.shrinkage) * student.weight + mixed
        student.weight += (1 - rule.beta) * self.velocity
        if student.spherical:
            student.weight *= self.lengths / np.linalg.norm(student.weight, axis=-1, keepdims=True)
        if student.readout is not None:
            student.readout = student.readout + self.readout_change
        self.slow = self.slow + self.slow_change
        self.forget_sums()


def random_rows(rng, shape, beside=None):
    """Uniformly random orthonormal rows, `[replicas, count, N]`, orthogonal to those `beside`."""
    rows = rng.standard_normal(shape)
    if beside is not None:
        rows = np.concatenate([np.broadcast_to(beside, shape), rows], 1)
    q, r = np.linalg.qr(rows.mT)
    return (q * np.sign(r.diagonal(0, 1, 2))[:, None]).mT[:, -shape[1] :]


def cosine(a, b):
    return ((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)).mean(-1)


@dataclass
class Simulator:
    learners: dict[str, Learner]
    task: Teachers | Clusters
    inputs: Inputs
    batch_size: int
    replicas: int
    rng: np.random.Generator
    seen: int = 0
    stored: list | None = None  # a training set's inputs and labels, `[replicas, size, ...]`
    shuffle: np.ndarray | None = None

    def examples(self, count):
        """Inputs `[replicas, count, N]`, and their labels without noise."""
        task, x = self.task, self.inputs.draw(self.rng, (self.replicas, count))
        if isinstance(task, Teachers):
            return x, task.truth.respond(task.truth.fields(x))
        c = self.rng.choice(len(task.means), x.shape[:2], p=task.priors / task.priors.sum())
        return task.means[c] + np.sqrt(task.variances[c])[..., None] * x, task.labels[c]

    def shown_teacher(self, number):
        members = self.task.members
        if members is None:
            return self.task.truth
        turn = [number % len(members.weight)]
        if self.task.in_random_order:
            turn = self.rng.integers(len(members.weight), size=self.replicas)
        return replace(members, weight=members.weight[turn])

    def labelled(self, number):
        x, label = self.examples(1)
        if isinstance(self.task, Teachers):
            teacher = self.shown_teacher(number)
            label = teacher.noisy(teacher.fields(x), self.rng)
        return x, label

    def from_set(self):
        size = self.inputs.set_size
        if self.stored is None:
            parts = zip(*map(self.labelled, range(size)), strict=True)
            self.stored = [np.concatenate(part, 1) for part in parts]
        if self.seen % size == 0 or self.inputs.order == "random":
            self.shuffle = self.rng.random((self.replicas, size)).argsort(1)
        number = self.shuffle[:, self.seen % size, None, None]
        return [np.take_along_axis(part, number, 1) for part in self.stored]

    def step(self):
        x, label = self.from_set() if self.inputs.set_size else self.labelled(self.seen)
        rng = self.rng
        students = {name: learner.student for name, learner in self.learners.items()}
        fields = {name: net.fields(x) for name, net in students.items()}
        outputs = {name: net.noisy(fields[name], rng) for name, net in students.items()}
        for name, learner in self.learners.items():
            net, tutors = learner.student, learner.tutors
            target = outputs[tutors[self.seen % len(tutors)]] if tutors else label
            Q = (w := net.weight @ self.inputs.root) @ w.mT
            signals = Signals(net, fields[name], outputs[name], target, Q, learner.state, rng)
            learner.gather(signals, x, self.seen / x.shape[-1])
        self.seen += 1
        for learner in self.learners.values():
            length = learner.rule.length
            if len(learner.changes) == length if length else self.seen % self.batch_size == 0:
                learner.end_batch(length or self.batch_size)
        if isinstance(self.task, Teachers) and (truth := self.task.truth).drift:
            B, c = truth.weight, 1 - truth.drift / x.shape[-1]
            turn = random_rows(rng, (self.replicas, *B.shape[1:]), B)
            truth.weight = c * B + np.sqrt(1 - c * c) * np.linalg.cholesky(B @ B.mT) @ turn

    def measure(self, votes, watched, has_errors, count=8):
        """{(variable, learner): [replicas, ...]}. Errors are counted on `count` new inputs."""
        (x, label), task, root = self.examples(count), self.task, self.inputs.root
        has_teacher = isinstance(task, Teachers)
        rows = (task.truth.weight if has_teacher else task.means) @ root

        def answer(net):
            return net.respond(net.fields(x))

        def error(net, output, label=label):
            if net.is_classifier:
                return ((1 - output * label) / 2).mean((1, 2))
            return 0.5 * ((output - label) ** 2).sum(2).mean(1)

        found = {}
        for name, learner in self.learners.items():
            net, w = learner.student, learner.student.weight @ root
            own = {
                "R_matrix": w @ rows.mT,
                "Q_matrix": w @ w.mT,
                "counted": error(net, answer(net)),
            }
            if has_errors:
                for ending in ("", "_test") if self.inputs.is_gaussian else ("_train",):
                    own["eps_abs" + ending] = abs(answer(net) - label).sum(2).mean(1)
            if self.stored is not None:
                own["eps_train"] = error(
                    net, net.respond(net.fields(self.stored[0])), self.stored[1]
                )
            if learner.rule.readout_eta:
                own["readout"] = net.readout
            if learner.rule.name == "cautious":
                own["rule_state"] = learner.state[:, 0].copy()
            if learner.rule.is_adaptive:
                own["rule_state"] = learner.slow
            if has_teacher and w.shape[1] == rows.shape[1]:
                own["R_J"] = cosine(w, rows)
                if task.members is not None:
                    own["R_BJ"] = cosine(w[:, None], task.members.weight @ root)
            if self.inputs.is_gaussian:
                own["eps_g"] = own["counted"]
                if learner.rule.average_rate:
                    own["eps_average"] = error(net, answer(replace(net, weight=learner.average)))
            if watched is not None:
                own["eps_watch"] = error(net, answer(net), answer(watched))[:, None]
            found |= {(variable, name): value for variable, value in own.items()}

        nets = [learner.student for learner in self.learners.values()]
        if len(nets) > 1 and len({net.weight.shape for net in nets}) == 1:
            w = np.stack([net.weight @ root for net in nets], 1)
            found["cosine_between", None] = cosine(w[:, :, None], w[:, None])
        if votes:
            mean = np.mean([answer(net) for net in nets], 0)
            found["eps_vote", None] = error(
                nets[0], np.sign(mean) if nets[0].is_classifier else mean
            )
        return found
