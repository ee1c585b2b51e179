# AdamW with averaging in place of decay (arXiv 2405.15682); needs the optimizers extra
defaults:
  - override /scheduler@_global_.scheduler: constant

_target_: schedulefree.AdamWScheduleFree
lr: null  # the peak learning rate, used as given
blr: null  # or that at lr_scaling.reference_batch_size, to be scaled
default_lr: {lr: 0.003, batch_size: 32, rule: sqrt}  # without lr or blr
weight_decay: 0.01  # decoupled from the gradient
betas: [0.9, 0.999]  # decays of the first and second moment
eps: 1.0e-8  # added to the root of the second moment
scaling_rule: {batch: sqrt, hidden: 1, head: 1, eps: true}  # for lr_scaling.base, as AdamW's
