# @package _global_
# Class-conditional flow matching on Fashion-MNIST, with ELF's optimizer and schedule
defaults:
  - override /recipe: elf
  - override /model: velocity
  - override /task: flow_matching
  - override /data: fashion_mnist

data:  # plain pixels from 0 to 1
  crop_padding: 0
  flip: false
  mean: [0.0]
  std: [1.0]
hooks:
  samples: {_target_: flow.Samples, size: '${model.size}', steps: 32, guidance: 1.5}
optimizer:
  blr: 3.0e-3  # the recipe's 1e-3 is for far longer runs
train:
  max_steps: 1500
  effective_batch_size: 512
  ema_decay: 0.99  # at the recipe's 0.9999 the average would still be mostly the initial weights
eval:
  every: 500
  metric: val_ema/loss
checkpoint:
  every: 500
log:
  every: 100
hardware:
  precision: fp32  # auto is bf16 on some processors, whose rounding depends on how a batch is split
