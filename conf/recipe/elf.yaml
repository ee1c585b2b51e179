# @package _global_
# ELF: Muon on all matrices, warm-up from zero, then a constant rate
defaults:
  - override /optimizer: muon
  - override /scheduler: constant

from_scratch: true  # so pretrained weights do not get these learning rates

optimizer:
  blr: 1.0e-3
  weight_decay: 0.0
  matrices: all_2d
scheduler:
  start_lr: 0.0
lr_scaling:
  rule: linear
  reference_batch_size: 256
param_groups:
  no_decay: false
train:
  clip_grad_norm: 1.0
  ema_decay: 0.9999
