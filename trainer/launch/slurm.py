"""Puts a submitit job back into Slurm's queue, once it has saved after a warning."""

import os
import re
import signal
import subprocess

from trainer.launch.job import Job, Outcome
from trainer.parallel.launcher import submitit_job
from trainer.parallel.stop import read_marker


def requeue_if_preempted(job: Job, outcome: Outcome) -> None:
    """Ends the process if the job is to run again. Submitit then stores no result, and its submitter waits on."""
    if submitit_job() is None or outcome.status not in ("stopped", "not started"):
        return
    # The time limit is announced by submitit's own signal; a pre-emption, on most clusters, by SIGTERM.
    own_signal = signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]
    was_warned = any(n in outcome.signals or outcome.stop == 128 + n for n in (own_signal, signal.SIGTERM))
    requeue = signal.getsignal(own_signal)  # submitit's handler, which had to wait for the checkpoint
    if not was_warned or not callable(requeue) or (job.sweep is not None and read_marker(job.sweep.marker)):
        return
    slurm = _slurms_record()
    if int(slurm.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        raise SystemExit(outcome.exit_status)  # Slurm has requeued it already, and would refuse to do so again
    is_ending = slurm.get("JobState") in ("CANCELLED", "COMPLETING")
    is_cancelled = is_ending and slurm.get("PreemptTime", "None") == "None" and slurm.get("Reason") != "TimeLimit"
    if not is_cancelled:
        requeue(own_signal, None)


def _slurms_record() -> dict[str, str]:
    """Returns what Slurm says of this job, or nothing. `scancel` sends the same SIGTERM as a pre-emption."""
    if "SUBMITIT_LOCAL_JOB_ID" in os.environ:
        return {}
    try:
        shown = subprocess.check_output(["scontrol", "show", "job", os.environ["SLURM_JOB_ID"]], text=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return {}
    # The job that bears an array's own id is listed together with its siblings.
    records = [dict(re.findall(r"(\w+)=(\S+)", record)) for record in shown.split("\n\n")]
    return next((record for record in records if record.get("JobId") == os.environ["SLURM_JOB_ID"]), records[0])
