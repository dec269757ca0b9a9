"""All that a fused kernel is compiled for. Fits with equal plans share one kernel."""

from typing import NamedTuple

from ....compiler import lower
from ....dynamics.checks import CheckedRule
from ...base import Start
from ..layouts import Layout, overlap_layout

AT_RUN_TIME = ("size", "origin", "freedom")  # of the layout's fields

# The driver reserves private memory for every thread that the card could hold, used or not:
# over 1 GiB at this size on an H100. Larger problems work in the replicas' own memory.
_MOST_PRIVATE_SLOTS = 640


class Plan(NamedTuple):
    source: str
    layout: Layout
    reads_t: bool
    is_small: bool

    @property
    def column_length(self) -> int:
        """A replica's slots, then its random numbers unless those are private."""
        return self.layout.end + (0 if self.is_small else self.layout.z_end)


def make_plan(rule: CheckedRule, start: Start) -> Plan:
    program = lower(rule)
    layout = overlap_layout(rule, program, start)._replace(**dict.fromkeys(AT_RUN_TIME, 0))
    is_small = layout.end + layout.z_end <= _MOST_PRIVATE_SLOTS
    return Plan(program.source, layout, "t" in rule.reads, is_small)
