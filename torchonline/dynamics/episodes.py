"""Runs an `EpisodeRule` on engines that take one example at a time.

The memory keeps the fields and the noise of the episode's examples so far, and one moving row keeps
each of their inputs. At the episode's last example the rule's answer counts, and the student takes
a share of each of those rows.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .example import Example, Update
from .lesson import Lesson

_SAME_THROUGHOUT = ("scalars", "Q", "Q_matrix")


class EpisodeStep(NamedTuple):
    """What one example does to the rows that keep the episode's inputs."""

    ends: Tensor  # [batch, 1]: 1 at the episode's last example, and otherwise 0
    is_kept_in: Tensor  # [batch, length − 1]: 1 for the row that is to keep this example's input
    earlier_changes: Tensor  # [batch, units, length − 1]: the earlier examples' f, at the end


class Episodes:
    """The memory is the number of examples so far, and then the last `length` − 1 examples."""

    def __init__(self, lesson: Lesson) -> None:
        assert lesson.length is not None
        self._lesson, self._earlier = lesson, lesson.length - 1
        names = ["field", "fixed_field", "normals", "uniforms", "fixed_scalars"]
        sample = vars(lesson.sample)
        self._widths = {
            name: sample[name].shape[-1]
            for name in (*names, *sorted(lesson.reads & {"t", "R"}))
            if sample[name] is not None and sample[name].shape[-1]
        }
        if lesson.task.custom_teacher is not None:
            self._widths["label"] = lesson.task.teacher.outputs
        self.memory_size = 1 + self._earlier * sum(self._widths.values())

    def sample_memory(self) -> Tensor:
        """A memory for each made-up example. Every other one is at the end of its episode."""
        field = self._lesson.sample.field
        generator = torch.Generator().manual_seed(0)
        memory = torch.rand(len(field), self.memory_size, generator=generator, device="cpu")
        memory[:, 0] = torch.arange(len(field), device="cpu") % (self._earlier + 1)
        memory[::2, 0] = self._earlier
        return memory.to(field)

    def __call__(self, example: Example, memory: Tensor) -> tuple[Update, EpisodeStep]:
        """The update, whose f is that of this example. It is 0 until the episode ends."""
        given, widths, count = vars(example), self._widths, memory[:, :1]
        now = torch.cat([given[name] for name in widths], 1)
        seen = torch.cat([memory[:, 1:], now], 1).unflatten(1, (self._earlier + 1, -1))
        parts = dict(zip(widths, seen.split(list(widths.values()), -1), strict=True))
        for name in _SAME_THROUGHOUT:
            if given[name] is not None:
                parts[name] = given[name][:, None].expand(-1, self._earlier + 1, -1)
        whole, ends = self._lesson(Example(**parts)), count == self._earlier

        def due(answer: Any) -> Any:
            """Until the end the rule has seen no real episode, and may have answered NaN."""
            if not isinstance(answer, Tensor):
                return answer and answer * ends.to(now)
            return torch.where(ends.reshape(-1, *[1] * (answer.ndim - 1)), answer, 0.0)

        changes = due(whole.change)
        update = Update(
            change=changes[:, -1],
            shrinkage=due(whole.shrinkage),
            memory=torch.cat([torch.where(ends, 0.0, count + 1), seen[:, 1:].flatten(1)], 1),
            scalar_change=due(whole.scalar_change),
            shares=due(whole.shares),
        )
        places = torch.arange(self._earlier, dtype=now.dtype, device=now.device)
        return update, EpisodeStep(ends.to(now), (count == places).to(now), changes[:, :-1].mT)
