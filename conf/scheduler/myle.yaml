# Warm-up, then the inverse square root of the step
_target_: trainer.schedules.myle
warmup_steps: null
warmup_epochs: null
warmup_ratio: 0.05
start_lr: null
warmup_from_zero: true
