"""The processes in which torch's loaders read data: how they start, how they end, and what to say if one dies."""

import re

from trainer.errors import RunError


def explain_worker_death(error: Exception) -> Exception:
    """Returns a RunError in place of torch's error for a loader worker that died, and any other as it is."""
    death = re.match(r"DataLoader worker \(pid.*?\) (is killed by signal: [\w ]+|exited unexpectedly)", str(error))
    if death is None:
        return error
    how = death[1].replace("is killed", "was killed")
    return RunError(f"A loader worker {how}. If memory or /dev/shm ran out, lower hardware.workers.")
