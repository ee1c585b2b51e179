# One process on the best device: CUDA, else MPS, else the CPU
device: auto
