# torch's MultiStepLR: times gamma at 50% and 75% of the run
_target_: torch.optim.lr_scheduler.MultiStepLR
milestones: null  # null: from the run's length
gamma: 0.1
