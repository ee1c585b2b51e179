defaults:
  - trainer_defaults
  - signal: sine  # a group of our own
  - override model: wave_net
  - override data: waves
  - override task: regression
  - _self_

paths:
  root: ${oc.env:PROJECT_ROOT,.}
  runs: ${paths.root}/runs

optimizer:
  lr: 0.02
train:
  max_steps: 600

hydra:
  run:
    dir: ${paths.runs}/${hydra:runtime.choices.signal}/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: ${paths.runs}/sweeps/${now:%Y-%m-%d_%H-%M-%S}
    subdir: ${hydra.job.num}
