"""How the system schedules the threads of an exchange between ranks."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def patient_threads() -> Iterator[None]:
    """On Linux, the threads that start meanwhile will not interrupt a running thread when they wake.

    gloo's poller spins while its worker holds their lock. On a busy core it would push that worker aside to do so.
    """
    with contextlib.ExitStack() as restore:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # a sandbox may refuse
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
