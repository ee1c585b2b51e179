# torch's ReduceLROnPlateau, stepped on eval.metric at each evaluation
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
mode: null  # null: eval.mode
factor: 0.5
patience: 2
threshold: 1.0e-4
cooldown: 0
min_lr: 0.0
