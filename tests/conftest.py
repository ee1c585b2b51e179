import os
import tempfile
from pathlib import Path

os.environ.setdefault("TRAINER_CACHE", str(Path(tempfile.gettempdir()) / f"trainer-tests-{os.getuid()}"))
os.environ["WANDB_ERROR_REPORTING"] = "false"
# Two test processes run side by side; spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
