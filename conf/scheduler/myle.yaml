# Warm-up, then the inverse square root of the step
_target_: trainer.schedules.myle
warmup_steps: null  # the warm-up in updates
warmup_epochs: null  # or in epochs
warmup_ratio: 0.05  # or as a share of the run
start_lr: null  # where the warm-up starts; null is the peak over its length
warmup_from_zero: true  # false holds the peak during the warm-up
