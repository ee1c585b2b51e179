# Sharded ranks that share the CPU's cores (gloo)
device: cpu
processes: 2
shard_size: all
