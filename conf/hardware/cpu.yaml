# One process on the CPU
device: cpu
