# torch's OneCycleLR, up to each group's own peak
_target_: torch.optim.lr_scheduler.OneCycleLR
max_lr: null  # null: each group's peak
total_steps: null  # null: the run's length
pct_start: 0.3
anneal_strategy: cos
div_factor: 25.0
final_div_factor: 1.0e+4
cycle_momentum: false
