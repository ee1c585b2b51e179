# @package _global_
# Swin Transformer: AdamW scaled from a batch of 512, warm-up, cosine
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine

from_scratch: true  # so pretrained weights do not get these learning rates

optimizer:
  blr: 5.0e-4
  weight_decay: 0.05
  betas: [0.9, 0.999]
  eps: 1.0e-8
scheduler:
  warmup_ratio: 0.0667  # 20 of 300 epochs
  final_lr_ratio: 0.01
lr_scaling:
  rule: linear
  reference_batch_size: 512
param_groups:
  no_decay: true
train:
  clip_grad_norm: 5.0
