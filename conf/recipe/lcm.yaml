# @package _global_
# Large Concept Models: AdamW with fairseq2's schedules, inverse square root first
defaults:
  - override /optimizer: adamw
  - override /scheduler: myle

from_scratch: true  # so pretrained weights do not get these learning rates

optimizer:
  lr: 4.0e-3
  weight_decay: 0.1
  betas: [0.9, 0.98]
  eps: 1.0e-6
train:
  clip_grad_norm: 1000.0

per_option:
  scheduler:
    myle:
      warmup_ratio: 0.08  # 800 of 10,000 updates
      start_lr: 1.0e-7
    cosine:
      warmup_ratio: 0.08
      start_lr: 1.0e-7
      final_lr: 1.0e-5
      decay_end_offset: 1
    polynomial:
      warmup_ratio: 0.08
      start_lr: 1.0e-7
      final_lr: 1.0e-5
      power: 200
    wsd:
      stage_ratio: [0.1, 0.4, 0.5]
      decay: exponential
      start_lr: 1.0e-7
      final_lr: 1.0e-5
