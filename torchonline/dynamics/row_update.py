"""From the learners' answers to one example, to the update of all rows and scalars of a model."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .episodes import EpisodeStep
from .example import Example, Update
from .layout import Role

if TYPE_CHECKING:
    from .model import Model


class RowUpdate:
    """Passes each learner's answer on to its rows and scalars in every role."""

    def __init__(
        self,
        model: "Model",
        example: Example,
        answers: Sequence[Update],
        episodes: Sequence[EpisodeStep | None],
    ) -> None:
        self.model, self.example, self.answers, self.episodes = model, example, answers, episodes
        self.ends: Any = 1.0  # 1 at the last example of a batch, and otherwise 0
        if model.batch_size > 1:
            assert example.counts is not None
            left = remainder(example.counts[:, 1:] + 1, model.batch_size)
            self.ends = (left == 0).to(left.dtype)

    def update(self) -> Update:
        model = self.model
        changes, shrinkages, shares = zip(*self._of_rows(), strict=True)
        all_shares = [share for own in shares for share in own]
        if model.teacher_factor is not None:
            all_shares.append(self._columns(model.task.drift / model.size, 1))
        return Update(
            change=torch.cat(changes, 1),
            shrinkage=torch.cat(shrinkages, 1) if model.shrinks else 0.0,
            memory=model.join_memory([answer.memory for answer in self.answers]),
            scalar_change=torch.cat([*self._of_scalars()], 1) if model.moves_scalars else None,
            shares=torch.cat(all_shares, 1) if all_shares else None,
        )

    def _columns(self, value: Any, width: int) -> Tensor:
        field = self.example.field
        if isinstance(value, Tensor):
            return value.to(field).expand(len(field), width)
        return field.new_full((len(field), width), value)

    def _of_rows(self) -> Iterator[tuple[Tensor, Tensor, list[Tensor]]]:
        model = self.model
        for (role, index), rows in model.row_places.items():
            f, width = self.answers[index].change, len(rows)
            if role is Role.TEACHER:
                yield f.new_zeros(len(f), width, *f.shape[2:]), self._columns(0.0, width), []
                continue
            learner, episode = model.learners[index], self.episodes[index]
            if role is Role.INPUT:
                assert episode is not None
                yield model.size**0.5 * episode.is_kept_in, model.size * episode.is_kept_in, []
                continue
            ends = self.ends if episode is None else episode.ends
            period = learner.lesson.length or model.batch_size
            kept, shares, gain = learner.passing(ends, period)[role]
            shrinkage = (1 - kept) * model.size
            taken = [
                self._columns(share, width)
                for source, share in shares.items()
                if (source, index) in model.row_places
            ]
            if episode is not None and Role.BATCH in shares:  # the inputs stand for a batch's sum
                taken.append(episode.earlier_changes.flatten(1) * (gain / model.size**0.5))
            if role is Role.STUDENT:
                shrinkage = self._due(self.answers[index].shrinkage, Role.SHRINKAGE_SUM, index)
                if learner.mixes:
                    mixing = self._own(Role.MIXING_SUM, index, width**2)
                    taken.append(self._due(mixing, Role.MIXING_SUM, index) / model.size)
            yield gain * f, self._columns(shrinkage, width), taken

    def _of_scalars(self) -> Iterator[Tensor]:
        for (role, index), place in self.model.scalar_places.items():
            own = self._own(role, index, len(place))
            if role is Role.READOUT:
                yield self._due(own, Role.READOUT_SUM, index)
            else:
                yield own - self._due(own, role, index)

    def _own(self, role: Role, index: int, width: int) -> Tensor:
        """What this example adds to the scalars of a role, times N."""
        answer = self.answers[index]
        sums = {Role.SHRINKAGE_SUM: answer.shrinkage, Role.MIXING_SUM: answer.shares}
        own = sums.get(role, answer.scalar_change)
        return self._columns(0.0 if own is None else own, width)

    def _due(self, own: Any, role: Role, index: int) -> Any:
        """The λ, A or g to apply now: the batch's sum at its last example, and otherwise 0."""
        if self.model.batch_size == 1:
            return own
        earlier = self.example.scalars[:, self.model.scalars_of(index, role)]
        return self.ends * (self.model.size * earlier + self._columns(own, earlier.shape[1]))


def remainder(whole: Tensor, period: int) -> Tensor:
    """`whole % period`, in a form that is much faster when it is compiled.

    A GPU divides through the reciprocal, so without the half a multiple could fall just short.
    """
    return whole - period * ((whole + 0.5) / period).floor()
