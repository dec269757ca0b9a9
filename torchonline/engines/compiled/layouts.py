"""The tables of integers through which Python tells a kernel where everything is."""

from typing import NamedTuple

from ...compiler import Program
from ...dynamics.checks import CheckedRule
from ..base import Start
from ..reduced import basis_size

BLOCK = 64  # examples × replicas whose random numbers are drawn together
INPUT_BLOCK = 32  # pairs of an input's normals that the weights engine makes together
WORDS_AT_ONCE = 256  # that it draws for them: few enough to stay in the first-level cache


class Job(NamedTuple):
    """One call of a CPU kernel. Most fields are addresses."""

    example: int  # the next example's number
    stops: int
    stop_count: int
    out: int  # the overlap engine's rows at each stop, or the weights
    replicas: int  # in the whole run
    first: int  # this job's first replica
    taken: int  # and how many it has
    streams: int  # their keys
    memory: int  # their slots
    scratch: int
    layout: int
    teachers: int
    rule: int
    draw: int


class Layout(NamedTuple):
    """The sizes of a problem, and the first slot of each part of a replica."""

    # The rule's slots, as in `Frame`.
    field: int
    teacher_field: int
    t: int
    Q: int
    R: int
    normals: int
    uniforms: int
    state: int
    f: int
    shrinkage: int
    radii: int  # slots: the lengths that a spherical student keeps
    end: int  # the number of slots

    size: int  # N
    origin: int  # the number of the example at t = 0
    units: int
    teacher_units: int
    shown: int  # the first teacher row that is shown
    members: int
    random_order: int
    normal_count: int
    uniform_count: int
    reads_Q: int
    reads_R: int
    shrinks: int
    spherical: int

    # The weights engine only.
    data: int = 0  # the address of the inputs
    data_count: int = 0

    # The overlap engine only.
    rows: int = 0  # slots: [C | P], row by row
    spare: int = 0  # slots: one more column of P
    span: int = 0  # the length of a teacher's row of coordinates
    basis: int = 0  # D
    freedom: int = 0  # N − D − M
    pairs: int = 0  # of normals in an example: D + M for the input, the rule's, the last for χ²
    z_chi_square: int = 0  # where the example's other random numbers are
    z_uniforms: int = 0  # the rule's, then one that picks the teacher
    z_end: int = 0


def input_room(size: int, slot: int) -> int:
    """The word at which the weights engine's scratch space keeps input `slot`, of N float32."""
    return WORDS_AT_ONCE + slot * INPUT_BLOCK * ((size - 1) // (2 * INPUT_BLOCK) + 1)


def common_layout(rule: CheckedRule, program: Program, start: Start) -> Layout:
    problem = rule.problem
    return Layout(
        **program.frame._asdict() | {"end": len(program.slots) + problem.student.units},
        radii=len(program.slots),
        size=problem.size,
        origin=start.origin,
        units=problem.student.units,
        teacher_units=problem.teacher.units,
        shown=problem.shown_rows.start,
        members=problem.shown_count,
        random_order=int(problem.random_order),
        normal_count=rule.normals,
        uniform_count=rule.uniforms,
        reads_Q=int("Q" in rule.reads),
        reads_R=int("R" in rule.reads),
        shrinks=int(rule.shrinks),
        spherical=int(problem.spherical),
    )


def overlap_layout(rule: CheckedRule, program: Program, start: Start) -> Layout:
    problem, common = rule.problem, common_layout(rule, program, start)
    units, basis = problem.student.units, basis_size(problem)
    spare, pairs = common.end + units * (basis + units), (basis + units + rule.normals + 2) // 2
    return common._replace(
        end=spare + units,
        rows=common.end,
        spare=spare,
        span=problem.span.size,
        basis=basis,
        freedom=problem.size - basis - units,
        pairs=pairs,
        z_chi_square=2 * pairs,
        z_uniforms=2 * pairs + 1,
        z_end=2 * pairs + rule.uniforms + 2,
    )
