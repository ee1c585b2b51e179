# One rank on every local GPU (NCCL)
device: cuda
processes: auto
