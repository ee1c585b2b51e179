# Warm-up, hold, then a linear, cosine, sqrt or exponential decay
_target_: trainer.schedules.wsd
stage_ratio: [0.05, 0.75, 0.2]
decay: linear
warmup_steps: null
warmup_epochs: null
warmup_ratio: null
start_lr: null
warmup_from_zero: true
final_lr: null
final_lr_ratio: 0.0
decay_start_steps: null
