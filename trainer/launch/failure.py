"""Turns an error on one rank into the outcome of its run."""

import traceback
from typing import Any

from trainer.config.secrets import redact
from trainer.errors import RunError, UsageError
from trainer.launch.job import Outcome
from trainer.loading.workers import explain_worker_death
from trainer.parallel.failures import ErrorOnAllRanks
from trainer.parallel.ranks import Ranks


def failure(error: Exception, ranks: Ranks, step: int | None) -> Outcome:
    error = explain_worker_death(ranks.explain_timeout(error))
    is_explained = isinstance(error, UsageError | RunError)
    line = str(error) if is_explained else traceback.format_exception_only(error)[-1].strip()
    where = f" on rank {ranks.rank}" if ranks.world_size > 1 and not is_explained else ""
    where += "" if step is None else f" after step {step}"
    report = f"Error{where}: {line}" if is_explained else f"Error{where}:\n{''.join(traceback.format_exception(error))}"
    if isinstance(error, ErrorOnAllRanks):
        report = f"{error.details}{report}"
    is_mistake = isinstance(error, UsageError) and step is None
    first_rank, first = ranks.first_error(f"{int(is_mistake)}{line}")
    status: Any = "refused" if first[0] == "1" else "failed"
    return Outcome(status, error=redact(first[1:]), report=redact(report.rstrip()) if first_rank == ranks.rank else "")
