_target_: torch.optim.RMSprop
lr: 1e-3
