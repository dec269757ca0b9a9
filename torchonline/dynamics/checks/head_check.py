"""Tries a user's head on made-up fields, and refuses one that would give a wrong curve."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...models.heads import ModuleHead
from ..recording import Recorder
from .purity import PurityCheck, first_read


def check_pure_head(head: ModuleHead) -> None:
    name, fields = head.name, head.sample_fields
    purity = PurityCheck(
        head.function,
        who=name,
        reads="its fields",
        error=ValueError,
        instead_of_drawing=(
            "If that is dropout, call head.eval() first. For noise, use noise_var or flip_prob."
        ),
        instead_of_counting="A head's answer must follow from its fields and its parameters alone.",
        mixes_the_batch=(
            f"{name} mixes the batch: one example's answer depends on the others. Work on the last "
            "axis alone, as in softmax(-1) or .sum(-1, keepdim=True)."
        ),
        absolute=1e-13,
    )

    def call(given: Tensor) -> Tensor:
        return head.respond(given, head.start)

    with purity.watching(fields, len(fields)):
        answer = call(fields)
    purity.check_repeatable(lambda: call(fields))
    purity.check_rows_apart(call, fields, 2 * fields.flip(0), answer, len(fields))
    has_diverged = head.start is not None and not head.start.isfinite().all()
    if not (has_diverged or answer.isfinite().all()):
        raise ValueError(
            f"{name} returns NaN or infinity for some fields, which may have any size and sign. "
            "Guard roots and logarithms with clamp."
        )
    if head.start is not None:
        try:
            head.linearised(fields, head.start)(torch.ones_like(answer))
        except RuntimeError as error:
            raise ValueError(
                f"{name} cannot be run with other parameters for each replica, which takes "
                "torch.vmap and autograd. Write it without masks and without writing into "
                f"tensors, as with torch.where and torch.cat: {error}"
            ) from error


def refuse_stale_reads(head: ModuleHead, moving: Mapping[str, Tensor]) -> None:
    """Refuse a head that reads a tensor which a fit keeps out of date until it ends."""
    with Recorder(head.sample_fields) as recorder:
        head.respond(head.sample_fields, head.start)
    if stale := first_read(recorder, head.function, moving):
        raise ValueError(
            f"{head.name} reads {stale}, which keeps its starting value until the fit ends. If "
            "that value is meant, take a copy with .clone() beforehand."
        )
