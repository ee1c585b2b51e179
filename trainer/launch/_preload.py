"""Runs once in the fork server, so that every rank of every job starts with torch loaded."""

import os
import signal

from trainer.hardware.allocator import resting_collector
from trainer.stop import ignore_signals

signal.signal(signal.SIGINT, signal.SIG_DFL)  # a Ctrl-C during the imports needs no traceback
# If an import asked CUDA itself whether there is a GPU, no forked process could use one.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

with resting_collector():
    import torch._dynamo  # noqa: F401  (DistributedDataParallel would import it in each rank, which takes seconds)

    import trainer.launch.rank  # noqa: F401
    from trainer.config.schema import Config

    Config.model_rebuild()  # pydantic would build it in each rank, when it is first used

ignore_signals()  # the server reports the ranks' exits, so it must outlive a signal to the whole process group
