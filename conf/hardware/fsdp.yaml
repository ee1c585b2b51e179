# One rank on every local GPU, each with a shard of the weights, gradients and optimizer state
device: cuda
processes: auto
shard_size: all
