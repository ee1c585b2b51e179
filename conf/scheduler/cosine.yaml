# Warm-up, then half a cosine to the final rate
_target_: trainer.schedules.cosine
warmup_steps: null  # the warm-up in updates
warmup_epochs: null  # or in epochs
warmup_ratio: 0.05  # or as a share of the run
start_lr: null  # where the warm-up starts; null is the peak over its length
warmup_from_zero: true  # false holds the peak during the warm-up
final_lr: null  # where the decay ends
final_lr_ratio: 0.0  # or as a share of the peak
decay_start_steps: null  # hold the peak until here; null is the end of the warm-up
decay_end_steps: null  # where the decay ends; null is the run's end
decay_end_epoch: null  # or in epochs
decay_end_offset: null  # or in updates after the run's end
