# torch's StepLR: times gamma after each third of the run
_target_: torch.optim.lr_scheduler.StepLR
step_size: null  # null: from the run's length
gamma: 0.1
