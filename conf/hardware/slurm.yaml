# @package _global_
# Submit to Slurm, and requeue on pre-emption (extra: slurm)
defaults:
  - override /hydra/launcher: slurm_requeue

hardware:
  device: auto
  processes: 1

hydra:
  mode: MULTIRUN
  launcher:
    tasks_per_node: ${hardware.processes}
    timeout_min: 240
