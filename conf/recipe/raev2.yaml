# @package _global_
# RAEv2: Gram Muon on all matrices, linear decay to a tenth of the rate
defaults:
  - override /optimizer: gmuon
  - override /scheduler: linear

from_scratch: true  # so pretrained weights do not get these learning rates

optimizer:
  lr: 2.0e-4
  weight_decay: 0.0
  matrices: all_2d
scheduler:
  final_lr_ratio: 0.1
param_groups:
  no_decay: false
train:
  clip_grad_norm: 1.0
  ema_decay: 0.9995
