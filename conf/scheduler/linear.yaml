# Warm-up, then a straight line to the final rate
_target_: trainer.schedules.linear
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
