"""FSDP2: weights, gradients and optimizer state spread over ranks. Only a sharded run imports this."""
