# Warm-up, hold, then a linear, cosine, sqrt or exponential decay
_target_: trainer.schedules.wsd
stage_ratio: [0.05, 0.75, 0.2]
decay: linear
warmup_steps: null  # the warm-up in updates
warmup_epochs: null  # or in epochs
warmup_ratio: null  # or as a share of the run
start_lr: null  # where the warm-up starts; null is the peak over its length
warmup_from_zero: true  # false holds the peak during the warm-up
final_lr: null  # where the decay ends
final_lr_ratio: 0.0  # or as a share of the peak
decay_start_steps: null  # hold the peak until here; null is the end of the warm-up
