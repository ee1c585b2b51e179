"""A loss over the whole batch, in the memory of one micro-batch: GradCache (Gao et al., arXiv 2101.06983)."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.engine.auto_batch import AnotherRankRanOut
from trainer.engine.context import Contexts
from trainer.engine.objective import Objective, OnSums, Sums
from trainer.errors import RunError, UsageError
from trainer.loading.order import Passes

Encoded = dict[str, Tensor]  # one row a sample under each name
_TOLERANCE = 0.02  # of the rows' norm; above the rounding of 16 bits, and far below other noise


class OverWholeBatch(Objective):
    """Encodes each micro-batch, computes the loss of all rows on every rank, and takes its gradient back.

    A rank's last micro-batch keeps its graph. The others are encoded a second time, from the same seeds and buffers.
    """

    may_be_redone = False  # after running out of memory, which the ranks must then agree on before they gather
    _has_compared = False

    def may_be_empty(self, passes: Passes) -> bool:
        return True

    def _accumulate(self, passes: Passes, contexts: Contexts, loss_weight: float, on_sums: OnSums) -> Sums:
        strategy, ranks, last = self._strategy, self._strategy.ranks, len(passes) - 1
        rewind_buffers = self._learner.saved_buffers.snapshot() if last else None
        with torch.set_grad_enabled(self._learner.compiler.is_on):  # or the blocks would be compiled a second time
            cached = [_detached(self._encode(passes, index, contexts, comes_again=True)[1]) for index in range(last)]
        live = self._encode(passes, last, contexts)[1]
        if self.may_be_redone and strategy.any_rank_failed(failed_here=False):
            raise AnotherRankRanOut
        self._statistics.combine()
        learned = [name for name, rows in live.items() if rows.requires_grad]
        for encoded in cached:
            for name in learned:
                encoded[name].requires_grad_()

        rows, sample_ids = self._gathered([*cached, live], passes)
        comes_again = bool(cached and learned)
        role, self._learner.norm_sync.role = self._learner.norm_sync.role, None  # here each rank has all samples
        context = contexts.for_whole_batch(sample_ids)
        loss, count, metrics = self._call(rows, context, "loss", is_last=not comes_again)
        self._learner.norm_sync.role = role
        has_targets = bool(count > 0)
        sums: Sums = [({**metrics, "loss": loss.detach()}, count)] if has_targets and ranks.rank == 0 else []
        if on_sums is not None:
            on_sums(sums)
        # Blocks that are computed again in the backward pass move their buffers again.
        restore_buffers = self._learner.saved_buffers.snapshot() if last or ranks.world_size > 1 else None
        # Every rank has the whole gradient of what `loss` itself uses, such as a temperature.
        strategy.backward(loss, has_targets * loss_weight / ranks.world_size)
        if comes_again and has_targets and rewind_buffers is not None:
            rewind_buffers()
            self._take_back(cached, passes, contexts)
        if restore_buffers is not None:
            restore_buffers()
        return sums

    def _encode(
        self, passes: Passes, index: int, contexts: Contexts, comes_again: bool = False, is_last: bool = False
    ) -> tuple[Tensor, Encoded]:
        own = passes[index]
        batch = self._filler(passes) if own is None else copy.deepcopy(own) if comes_again else own  # it may be changed
        with self._counting(own):
            anchor, encoded = self._forward(batch, index, contexts, "encode", is_last)
            self._learner.norm_sync.end_forward()
        return anchor, self._learner.device.put(checked_rows(encoded, len(batch.sample_ids)))

    def _gathered(self, parts: list[Encoded], passes: Passes) -> tuple[Encoded, np.ndarray]:
        """All ranks' rows in the order of the batch, and their samples. This rank's own keep their graph."""
        ranks, ids = self._strategy.ranks, [own.sample_ids if own else np.arange(0) for own in passes]
        own = joined(
            [{name: rows[: len(i)] for name, rows in part.items()} for part, i in zip(parts, ids, strict=True)]
        )
        everyones = ranks.all_gather((own_ids := np.concatenate(ids), _layout(own)))
        _check_alike([layout for _, layout in everyones])
        sample_ids = np.sort(np.concatenate([their_ids for their_ids, _ in everyones]))
        if ranks.world_size == 1 and np.array_equal(sample_ids, own_ids):
            return own, sample_ids
        indices, whole = self._learner.device.put(torch.from_numpy(np.searchsorted(sample_ids, own_ids))), {}
        for name, rows in own.items():
            if rows.requires_grad:  # only this rank takes their gradient back, so it takes all ranks' shares of it
                rows.register_hook(lambda gradient: None if gradient is None else gradient * ranks.world_size)
            others = rows.new_zeros(len(sample_ids), *rows.shape[1:]).index_copy_(0, indices, rows.detach())  # (B, ...)
            ranks.start_all_reduce_sum(others.view(-1).view(torch.uint8))()  # bytes, so any dtype arrives exactly
            whole[name] = others.index_copy(0, indices, rows)
        return whole, sample_ids

    def _take_back(self, cached: list[Encoded], passes: Passes, contexts: Contexts) -> None:
        """Encodes each micro-batch again, and backpropagates the gradient of its rows."""
        self._statistics.begin(len(passes))
        for index, before in enumerate(cached):
            total, encoded = self._encode(passes, index, contexts, is_last=index == len(cached) - 1)
            if not self._has_compared and passes[index]:
                _check_repeated(before, encoded)
            for name, rows in before.items():
                if rows.grad is not None:
                    total = total + (encoded[name] * rows.grad).sum()
            self._strategy.backward(total, 1.0 if passes[index] else 0.0)
        self._statistics.discard()
        self._has_compared = True


def checked_rows(encoded: Any, samples: int) -> Encoded:
    if not isinstance(encoded, Mapping) or not encoded:
        raise UsageError(f"The task's encode returned a {type(encoded).__name__}. Return a dict of tensors.")
    for name, rows in encoded.items():
        if not isinstance(rows, Tensor) or rows.shape[:1] != (samples,):
            what = f"has shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else f"is a {type(rows).__name__}"
            raise UsageError(
                f"The task's encode must return one row for each of the {samples} samples, and {name} {what}. "
                "Keep the samples as its first dimension."
            )
    return dict(encoded)


def joined(parts: Sequence[Encoded]) -> Encoded:
    _check_alike(list(map(_layout, parts)))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]


def _layout(encoded: Encoded) -> str:
    return ", ".join(f"{name} {tuple(rows.shape[1:])} {rows.dtype}" for name, rows in encoded.items())


def _check_alike(layouts: list[str]) -> None:
    for other in set(layouts) - {layouts[0]}:
        raise UsageError(
            f"The task's encode gave rows of {layouts[0]} for one micro-batch, and of {other} for another. "
            "Pool or pad them to one shape."
        )


def _check_repeated(before: Encoded, again: Encoded) -> None:
    for name, rows in before.items():
        if rows.requires_grad and (again[name] - rows).float().norm() > _TOLERANCE * rows.float().norm():
            raise RunError(
                f"The task's encode gave other rows for {name} the second time, so its gradient would be wrong. "
                "Draw noise from the context or the global generators, and keep what a pass changes in buffers."
            )


def _detached(encoded: Encoded) -> Encoded:
    """Copies, as a view such as a class token's would keep all tokens in memory."""
    return {name: rows.detach().clone() for name, rows in encoded.items()}
