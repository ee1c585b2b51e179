# One process on a CUDA GPU
device: cuda
