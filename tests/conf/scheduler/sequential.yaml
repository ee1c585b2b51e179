_target_: torch.optim.lr_scheduler.SequentialLR
milestones: [4]
schedulers:
  - {_target_: torch.optim.lr_scheduler.LinearLR, start_factor: 0.1, total_iters: 4}
  - {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: 8}
