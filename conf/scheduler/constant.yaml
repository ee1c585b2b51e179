# Warm-up, then the peak rate
_target_: trainer.schedules.constant
warmup_steps: null
warmup_epochs: null
warmup_ratio: 0.05
start_lr: null
warmup_from_zero: true
