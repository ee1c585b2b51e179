# @package _global_
# Cross-entropy plus Dice under DCP's optimizer and schedule, until average precision stops rising
defaults:
  - override /recipe: dcp
  - override /model: unet
  - override /task: segmentation
  - override /data: scenes

hooks:
  overlays: {_target_: shoes.Overlays, dataset: '${data.val}'}
optimizer:
  lr: 0.05  # the recipe's 1e-2 is for longer runs
train:
  max_steps: 4000
  effective_batch_size: 32
eval:
  every: 150
  metrics:  # over every pixel of a set
    ap: {_target_: torchmetrics.classification.BinaryAveragePrecision}
    auroc: {_target_: torchmetrics.classification.BinaryAUROC}
  metric: val/ap
  patience: 2
  predictions: true
checkpoint:
  every: 300
log:
  every: 50
hardware:
  precision: fp32  # auto is bf16 on some processors, whose rounding depends on how a batch is split
