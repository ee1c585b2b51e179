# @package _global_
# A detector of garments, scored by COCO's mean average precision
defaults:
  - override /model: retinanet
  - override /task: detection
  - override /data: scenes

optimizer: {lr: 2.0e-3}
train: {max_steps: 1200, effective_batch_size: 16}
eval:
  every: 300
  metric: val/boxes/map
  metrics:
    boxes: {_target_: torchmetrics.detection.MeanAveragePrecision}
hooks:
  pictures: {_target_: detect.Pictures, scenes: '${data.val}'}
log: {every: 50}
hardware: {precision: fp32}
