"""Reads an IterableDataset, whether or not it shares itself out over the ranks."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from trainer.errors import RunError, UsageError
from trainer.loading.generators import own_generators
from trainer.loading.inspect import ParameterUse, digest
from trainer.loading.loader import Collate, Take
from trainer.loading.order import MicroBatch, Passes
from trainer.loading.seeding import derive, seed_all
from trainer.loading.workers import awaiting_worker_death, worker_options
from trainer.parallel.ranks import Ranks
from trainer.plan.batch import BatchSplit, cut, share
from trainer.plan.origin import Origin
from trainer.torch_internals import stop_loader_workers

_PEEK, _COMPARED = 16, 64


class _Chunks(IterableDataset[list[Any]]):
    """One epoch in lists of samples, each sample seeded. Resumes by the stream's state, else by replay."""

    def __init__(self, source: "Stream", size: int, key: int, epoch_key: int | None = None) -> None:
        """`key` may differ by rank. Without an `epoch_key`, the stream's own generators draw alike in all readers."""
        self.stream, self._own_generators = source.dataset, source.own_generators
        self.size, self.key, self._epoch_key = size, key, epoch_key
        self._taken = 0
        self._samples: Any = None
        self._ended = False  # a stream may rewind its own state when it ends
        self._saved: dict[str, Any] = {"taken": 0, "ended": False, "stream": None}

    def __iter__(self) -> Iterator[list[Any]]:
        worker = get_worker_info()
        key = derive(self.key, worker.id if worker else 0)
        state = self._saved["stream"]
        if state is not None and hasattr(self.stream, "load_state_dict"):
            self.stream.load_state_dict(state)
        self._ended = self._saved["ended"]
        if self._ended:
            return iter(())
        seed_all(key - 1)
        self._seed_own_generators(self._epoch_key or 0)
        self._samples = iter(self.stream)
        if state is not None and not hasattr(self.stream, "load_state_dict"):
            self._samples.load_state_dict(state)
        self._taken = 0 if state is None else self._saved["taken"]
        samples = self._seeded(key)
        for _ in itertools.islice(samples, self._saved["taken"] - self._taken):
            pass
        return iter(lambda: list(itertools.islice(samples, self.size)), [])

    def _seeded(self, key: int) -> Iterator[Any]:
        while True:
            seed_all(key + self._taken)
            if self._taken:  # up to the first sample all readers draw alike, as they may be dealing out the files
                self._seed_own_generators((0 if self._epoch_key is None else key) + self._taken)
            try:
                sample = next(self._samples)
            except StopIteration:
                self._ended = True
                return
            self._taken += 1
            yield sample

    def _seed_own_generators(self, seed: int) -> None:
        for generator in self._own_generators:
            generator.seed(seed)

    def state_dict(self) -> dict[str, Any]:
        owners = [owner for owner in (self.stream, self._samples) if hasattr(owner, "load_state_dict")]
        state = copy.deepcopy(owners[0].state_dict()) if owners else None
        return {"taken": self._taken, "ended": self._ended, "stream": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state


class Stream:
    """An IterableDataset, and what its first samples show: whether each rank reads a shard of its own."""

    def __init__(self, dataset: Any, collate: Collate | None, ranks: Ranks, key: str) -> None:
        self.dataset, self.collate, self._ranks = dataset, collate or default_collate, ranks
        # A stream that saves its state answers for its generators.
        self.own_generators = [] if hasattr(dataset, "load_state_dict") else own_generators(dataset, key)
        self._collate_generators = own_generators(collate, f"{key}.collate")
        with ParameterUse() as self.use:
            self.first = self.peek(self.use.copies)
        firsts = ranks.all_gather(self.first)
        self.first = next((samples for samples in firsts if samples), [])
        if not self.first:
            raise UsageError(f"{key} is a stream that yields no samples.")
        # Where all ranks see the same samples, each must take only its slice of them.
        self.is_split_by_rank = len({digest(samples) for samples in firsts}) > 1

    def peek(self, copies: dict[int, Any] | None = None) -> list[Any]:
        chunks = _Chunks(self, _PEEK, derive("peek"))
        with contextlib.suppress(Exception):  # it holds an open file, say: then it has to start anew on each iter()
            chunks = copy.deepcopy(chunks, copies)
        return next(iter(chunks), [])

    def check_workers(self, workers: int) -> None:
        if workers < 2:
            return
        chunks = iter(DataLoader(_Chunks(self, _PEEK, 0), **worker_options(workers)))
        with awaiting_worker_death(workers):
            firsts = [digest(chunk) for chunk in itertools.islice(chunks, 2)]
        stop_loader_workers(chunks)
        if len(firsts) == 2 and firsts[0] == firsts[1]:
            raise UsageError(
                f"With hardware.workers={workers}, every worker yields the same samples of the stream. "
                "Share it out by torch.utils.data.get_worker_info(), or set hardware.workers to 0 or 1."
            )

    def collated(self, samples: list[Any], seed: int) -> Any:
        seed_all(seed)
        for generator in self._collate_generators:
            generator.seed(seed)
        return self.collate(samples)

    def validation_groups(self, group_size: int, micro: int, max_samples: int | None) -> Iterator[list[MicroBatch]]:
        """The ranks take the groups in turn, unless each has its own shard."""
        rank, ranks = self._ranks.rank, self._ranks.world_size
        if self.is_split_by_rank and max_samples is not None:
            max_samples = len(share(range(max_samples), rank, ranks))
        samples = itertools.islice(itertools.chain.from_iterable(_Chunks(self, 1, derive("fixed"))), max_samples)
        for number, chunk in enumerate(iter(lambda: list(itertools.islice(samples, group_size)), [])):
            ids = number * group_size + np.arange(len(chunk))
            ids = ids * ranks + rank if self.is_split_by_rank else ids
            if self.is_split_by_rank or number % ranks == rank:
                parts = (slice(rows.start, rows.stop) for rows in cut(range(len(chunk)), micro))
                yield [MicroBatch(self.collated(chunk[p], derive("fixed", int(ids[p][0]))), ids[p]) for p in parts]


class _Ahead(NamedTuple):
    """The samples that come next, which were read for a checkpoint's sake."""

    state: dict[str, Any]  # of this rank, before them
    chunk: list[Any]
    error: Exception | None  # which must not cost the checkpoint


class StreamBatches:
    """This rank's micro-batches of each update. A rank that runs dry sits out until all have; then an epoch starts."""

    def __init__(
        self,
        stream: Stream,
        position: int,
        batch: BatchSplit,
        ranks: Ranks,
        seed: int,
        workers: int,
        drop_last: bool,
        take: Take,
        origin: Origin,
    ) -> None:
        self._origin = origin
        self._stream, self._position, self._batch, self._ranks = stream, position, batch, ranks
        self._seed, self._workers, self._drop_last, self._take = seed, workers, drop_last, take
        self.epoch, self._dry, self._epoch_is_empty = 0, False, True
        self._last, self._repeats = list[Any](), False
        self._loader: Any = None
        self._chunks: Any = None
        self._saved: Any = None
        self._ahead: _Ahead | None = None

    def __iter__(self) -> "StreamBatches":
        return self

    def __next__(self) -> Passes:
        if not self._repeats:
            self._last, self._position = self._next_update(), self._position + 1
        chunk, batch, ranks, self._repeats = self._last, self._batch, self._ranks, False
        position = self._position - 1
        first = self._origin.first_sample(position, batch.effective)
        if self._stream.is_split_by_rank:
            first += share(range(batch.effective), ranks.rank, ranks.world_size).start
            passes = batch.own_passes(len(chunk))
        else:
            passes = batch.passes(len(chunk), ranks.rank)

        def read(rows: np.ndarray) -> Any:
            seed = derive("collate", self._seed, first + int(rows[-1]))
            return self._stream.collated([chunk[row] for row in rows], seed)

        return [
            MicroBatch(self._take(read, rows, len(chunk), position), first + np.array(rows)) if rows else None
            for rows in passes
        ]

    def repeat_last(self, batch: BatchSplit) -> "StreamBatches":
        """From now on the samples are cut as `batch` says, and those of the last update come once more."""
        self._batch, self._repeats = batch, True
        return self

    def _next_update(self) -> list[Any]:
        is_split_by_rank, ranks = self._stream.is_split_by_rank, self._ranks
        while True:
            chunk = self._next_chunk()
            most = ranks.start_all_reduce_max([len(chunk)]) if is_split_by_rank else None
            if chunk or (most and most()[0]):  # only a rank that has run dry waits for the answer
                break
            if self._epoch_is_empty:
                raise RunError(
                    f"The stream yields less than one batch of {self._batch.effective} in epoch {self.epoch + 1}. "
                    "It must start anew on each iter(); or lower train.effective_batch_size or train.max_steps."
                )
            self.close()
            self.epoch, self._dry, self._epoch_is_empty = self.epoch + 1, False, True
        self._epoch_is_empty = False
        return chunk

    def _next_chunk(self) -> list[Any]:
        if ahead := self._ahead:
            self._ahead = None
            if ahead.error:
                raise ahead.error
            return ahead.chunk
        while not self._dry:
            with awaiting_worker_death(self._workers):
                chunk: list[Any] = next(self._open() if self._chunks is None else self._chunks, [])
            self._dry = not chunk
            if self._stream.is_split_by_rank or not self._drop_last or len(chunk) == self._batch.effective:
                return list(chunk)
        return []

    def _open(self) -> Any:
        stream, size, rank = self._stream, self._batch.effective, 0
        if stream.is_split_by_rank:
            size, rank = len(share(range(size), self._ranks.rank, self._ranks.world_size)), self._ranks.rank
        if hasattr(stream.dataset, "set_epoch"):
            stream.dataset.set_epoch(self.epoch)
        chunks = _Chunks(stream, size, derive("stream", self._seed, self.epoch, rank), derive(self._seed, self.epoch))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torchdata's own deprecations, which a user cannot act on
            from torchdata.stateful_dataloader import StatefulDataLoader

            self._loader = StatefulDataLoader(chunks, **worker_options(self._workers))
            if self._saved is not None:
                self._loader.load_state_dict(self._saved)
            self._chunks, self._saved = iter(self._loader), None
        return self._chunks

    def close(self) -> None:
        stop_loader_workers(self._chunks)
        self._loader = self._chunks = None

    def state_dict(self) -> dict[str, Any]:
        states = self._ranks.all_gather(self._read_ahead().state)
        return {
            "epoch": self.epoch,
            "workers": self._workers,
            "ranks": states if self._stream.is_split_by_rank else states[:1],
        }

    def _read_ahead(self) -> _Ahead:
        if self._ahead is None:
            loader = self._saved if self._loader is None or self._dry else self._loader.state_dict()
            dataset = self._stream.dataset  # once dry, its state is what it carries into the next epoch
            ended = dataset.state_dict() if self._dry and hasattr(dataset, "load_state_dict") else None
            state = {"dry": self._dry, "loader": loader, "ended": ended}
            try:
                chunk = self._next_chunk()
                self._ahead = _Ahead(
                    state | {"next": [digest(sample)[:8] for sample in chunk[:_COMPARED]]}, chunk, None
                )
            except Exception as error:
                self._ahead = _Ahead(state, [], error)
        return self._ahead

    def _goes_on_as_saved(self, state: dict[str, Any] | None) -> bool:
        if state is None:
            return True
        saved = state["ranks"][self._ranks.rank if self._stream.is_split_by_rank else 0].get("next")
        now = self._read_ahead().state.get("next") if saved else None
        pairs = [] if now is None else list(zip(saved, now or [None], strict=False))  # a branch may have another batch
        is_same = sum(one != other for one, other in pairs) <= len(pairs) // 16  # processors round in other ways
        return all(self._ranks.all_gather(is_same))

    def resume(self, state: dict[str, Any] | None, is_complete: bool, is_exact: bool) -> None:
        """Goes on where `state` was saved: by that state if it can, else by reading the stream again up to there."""
        readers = self._ranks.world_size if self._stream.is_split_by_rank else 1
        if state is not None and len(state["ranks"]) != readers:
            raise UsageError(
                f"Cannot resume: the stream was shared out over {len(state['ranks'])} rank(s), and now over {readers}, "
                "so samples would be repeated or skipped. Use the same ranks, or start anew with train.init_from."
            )
        if state is not None and max(state["workers"], 1) != max(self._workers, 1):
            raise UsageError(
                f"Cannot resume a stream with hardware.workers={self._workers}: other workers give another order, so "
                f"samples would be repeated or skipped. Keep hardware.workers={state['workers']}."
            )
        if state is not None and is_complete and state["workers"] == self._workers:
            dataset = self._stream.dataset
            start = copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "load_state_dict") else None
            self._load_state_dict(state)
            if not is_exact or self._goes_on_as_saved(state):
                return
            self.close()  # its state lacks something, such as a shuffle buffer
            self.epoch, self._dry, self._ahead = 0, False, None
            if start is not None:
                dataset.load_state_dict(start)
        if self._origin.position:
            raise UsageError(
                "Cannot resume: this stream would have to be read again from its start, and the run has changed its "
                "batch or its data since. Keep hardware.workers, and give the stream a whole state that can be saved."
            )
        console = Console(stderr=True)
        is_quiet = self._ranks.rank > 0 or not console.is_terminal
        for _ in track(
            range(self._position), "Replaying the stream", console=console, transient=True, disable=is_quiet
        ):
            self._next_update()
        if is_exact and not self._goes_on_as_saved(state):
            raise UsageError(
                "Cannot resume: the stream goes on with other samples than it would have, so some would be repeated "
                "and others never seen. It may shuffle without a seed, or call the model (for which there is the "
                "task's rollout). To go on with the samples that it gives now, set checkpoint.exact_stream=false."
            )

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        reader = self._ranks.rank if self._stream.is_split_by_rank else 0
        self.epoch, self._epoch_is_empty = state["epoch"], False
        own = state["ranks"][reader]
        self._dry, self._saved = own["dry"], own["loader"]
        if own["ended"] is not None:
            self._stream.dataset.load_state_dict(own["ended"])
        if self._saved is not None:
            self._open()
