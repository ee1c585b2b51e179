# @package _global_
# An autoencoder under RAEv2's optimizer and schedule, joined late by a discriminator with its own
defaults:
  - /optimizer@phases.critic.optimizer: adamw
  - /scheduler@phases.critic.scheduler: cosine
  - override /recipe: raev2
  - override /model: autoencoder
  - override /task: adversarial
  - override /data: no_bags

phases:
  critic:
    match: task.discriminator.*
    start_step: 800
    optimizer: {lr: 2.0e-3, betas: [0.5, 0.9]}
    scheduler: {final_lr_ratio: 0.1}
hooks:
  reconstructions:
    _target_: autoencoder.Reconstructions
    datasets: ['${data.val}', '${data.val_sets.bags}']
optimizer:
  lr: 5.0e-3  # the recipe's 2e-4 is for far longer runs
train:
  max_steps: 2400
  effective_batch_size: 32
  ema_decay: 0.98  # at the recipe's 0.9995 the initial weights would still be nearly a third of the average
eval:
  every: 800
  batch_size: 250
checkpoint:
  every: 800
log:
  every: 100
hardware:
  precision: fp32  # auto is bf16 on some processors, whose rounding depends on how a batch is split
