# AdamW with averaging in place of decay (arXiv 2405.15682); needs the optimizers extra
defaults:
  - override /scheduler@_global_.scheduler: constant

_target_: schedulefree.AdamWScheduleFree
lr: null
blr: null
default_lr: {lr: 0.003, batch_size: 32, rule: sqrt}  # without lr or blr
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1.0e-8
