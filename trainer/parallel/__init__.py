"""The device, the ranks, and the three strategies that share out an update: one process, DDP and FSDP."""
