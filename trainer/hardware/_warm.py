"""Imported once by the fork server, so that every rank of every job starts with torch loaded."""

import signal

import trainer.launch.rank  # noqa: F401

# The server must outlive a signal to the whole process group: it reports the ranks' exits.
for _number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(_number, signal.SIG_IGN)
