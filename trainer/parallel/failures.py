"""Errors in users' hooks and metrics, which all ranks learn of together, so that the run can be saved first."""

import contextlib
import traceback
from collections.abc import Iterator

from trainer.errors import RunError, UsageError
from trainer.parallel.ranks import Ranks


class ErrorOnAllRanks(RunError):
    """Raised on every rank at the same point, between two updates. The loop saves before it passes this on."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details  # the traceback of the user's code


class Failures:
    """Holds back an error of this rank until the ranks can agree on it."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._error: Exception | None = None
        self._texts: tuple[str, str] | None = None

    def __bool__(self) -> bool:
        return self._error is not None

    @contextlib.contextmanager
    def catching(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error, where = error, f" on rank {self._ranks.rank}" if self._ranks.world_size > 1 else ""
            if isinstance(error, UsageError | RunError):
                self._texts = f"{what} failed{where}: {error}", ""
            else:
                line = traceback.format_exception_only(error)[-1].strip()
                self._texts = f"{what} failed{where}: {line}", "".join(traceback.format_exception(error))

    def raise_on_all_ranks(self) -> None:
        """All ranks call this."""
        if self._ranks.all_reduce_max([bool(self)])[0]:
            raise ErrorOnAllRanks(*next(filter(None, self._ranks.all_gather(self._texts)))) from self._error
