# One process on an Apple GPU
device: mps
