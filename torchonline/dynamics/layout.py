"""Which moving rows and scalars a model has, and which rows take a share of which."""

from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import accumulate, pairwise
from typing import NamedTuple


class Role(Enum):
    """What a moving row or a scalar is for. The rows are laid out in this order.

    A row takes shares of earlier rows only, unless a rule mixes the units of its student.
    """

    INPUT = "x/√N for each example of an episode but its last"
    BATCH = "the sum of f xᵀ/N over the unfinished batch"
    VELOCITY = "Momentum's P"
    STUDENT = "a learner's weights"
    AVERAGE = "Averaged's W̄"
    TEACHER = "orthonormal rows that span a drifting teacher"
    # The scalars.
    READOUT = "a learner's own scalars: its readout, and then its rule's slow variables"
    READOUT_SUM = "the sum of g/N over the unfinished batch"
    SHRINKAGE_SUM = "the sum of λ/N over the unfinished batch"
    MIXING_SUM = "the sum of a rule's mixing, over N, in the unfinished batch"


Part = tuple[Role, int]  # a role, and the number of the learner that has it
Places = Mapping[Part, range]
TEACHER: Part = (Role.TEACHER, 0)

# The roles of which a row in each role takes a share.
SOURCES = {
    Role.VELOCITY: (Role.BATCH,),
    Role.STUDENT: (Role.BATCH, Role.VELOCITY),
    Role.AVERAGE: (Role.STUDENT,),
}
_ORDER = list(Role)


def lay_out(sizes: Mapping[Part, int]) -> dict[Part, range]:
    """Consecutive places for the parts that are not empty, by role and then by learner."""
    parts = sorted(filter(sizes.get, sizes), key=lambda part: (_ORDER.index(part[0]), part[1]))
    ends = pairwise(accumulate((sizes[part] for part in parts), initial=0))
    return {part: range(*pair) for part, pair in zip(parts, ends, strict=True)}


def count(places: Places) -> int:
    return sum(map(len, places.values()))


def of_role(places: Places, role: Role) -> slice:
    """The places that all learners have in one role. They follow one another."""
    own = [place for (kind, _), place in places.items() if kind is role]
    return slice(own[0].start, own[-1].stop) if own else slice(0, 0)


def as_slice(place: range) -> slice:
    return slice(place.start, place.stop)


class RowBlock(NamedTuple):
    """The rows that one learner has in one role."""

    rows: range
    sources: tuple[int, ...] = ()  # first rows of blocks; its row k takes a share of their row k
    # Runs of rows of which each of its rows takes a share of every one: an episode's inputs, and
    # last its own rows, if they mix.
    dense_sources: tuple[range, ...] = ()
    shows_overlaps: bool = False  # whether `Example.Q_matrix` has those of its rows
    is_spherical: bool = False  # rescaled to its starting lengths after every example

    @property
    def mixes(self) -> bool:
        """Whether its rows take shares of one another."""
        return self.rows in self.dense_sources

    @property
    def shares(self) -> int:
        return len(self.rows) * (len(self.sources) + sum(map(len, self.dense_sources)))


class OverlapRun(NamedTuple):
    """The overlaps of moving row `first + i` with row `other + i`, for i below `length`.

    The other row is a moving one if any rows drift, and otherwise a fixed one.
    """

    first: int
    other: int
    length: int


class RowLayout(NamedTuple):
    """All that an engine has to know of a model's rows."""

    blocks: tuple[RowBlock, ...]
    overlaps: tuple[OverlapRun, ...]  # the columns of `Example.R`
    drifting: range  # the last rows

    @property
    def is_spherical(self) -> bool:
        return any(block.is_spherical for block in self.blocks)

    @property
    def kept_inputs(self) -> int:
        """How many rows keep an episode's inputs. They come first, and no rule reads them."""
        sources = (x for block in self.blocks for x in block.dense_sources if x != block.rows)
        return max((source.stop for source in sources), default=0)

    @property
    def shares(self) -> int:
        """How many entries of A there are in `Update.shares`."""
        return sum(block.shares for block in self.blocks)

    def with_columns(self) -> Iterator[tuple[RowBlock, list[tuple[int, int]]]]:
        """The blocks from last to first, each with its sources and their columns in the shares.

        In this order a block is changed only after all that read it.
        """
        for block in reversed(self.blocks):
            column = self._first_column(block)
            yield block, [(s, column + k * len(block.rows)) for k, s in enumerate(block.sources)]

    def dense_columns(self, block: RowBlock) -> Iterator[tuple[range, int]]:
        """Each dense source of the block, and the first column of its `[rows, source]` shares."""
        column = self._first_column(block) + len(block.rows) * len(block.sources)
        for source in block.dense_sources:
            yield source, column
            column += len(block.rows) * len(source)

    def overlap_matrices(self) -> Iterator[tuple[range, int]]:
        """The rows of each matrix in `Example.Q_matrix`, and the column at which it begins."""
        column = 0
        for rows in (block.rows for block in self.blocks if block.shows_overlaps):
            yield rows, column
            column += len(rows) ** 2

    def _first_column(self, block: RowBlock) -> int:
        return sum(other.shares for other in self.blocks if other.rows.start < block.rows.start)
