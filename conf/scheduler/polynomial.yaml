# Warm-up, then (1 - progress)^power to the final rate
_target_: trainer.schedules.polynomial
power: 2.0
warmup_steps: null
warmup_epochs: null
warmup_ratio: 0.05
start_lr: null
warmup_from_zero: true
final_lr: null
final_lr_ratio: 0.0
decay_start_steps: null
decay_end_steps: null
decay_end_epoch: null
decay_end_offset: null
