# torch's CosineAnnealingLR, with no warm-up
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: null  # null: the run's length
eta_min: 0.0
