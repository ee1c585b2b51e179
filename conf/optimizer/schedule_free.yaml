# AdamW with averaging in place of decay (arXiv 2405.15682); needs the optimizers extra
defaults:
  - override /scheduler@_global_.scheduler: constant

_target_: schedulefree.AdamWScheduleFree
lr: null
blr: 0.032
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1.0e-8
