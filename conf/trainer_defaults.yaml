# Every key and group, as docs/config.md explains them. A primary config starts with
# `defaults: [trainer_defaults, _self_]`.
defaults:
  - _self_
  - scheduler: cosine  # before optimizer, which may pick another
  - optimizer: adamw
  - model: gpt
  - task: language_model  # before data, which may pick another
  - data: python_source
  - hardware: auto
  - tracker: null
  - recipe: null
  - experiment: null
  - override hydra/job_logging: stdout

seed: 0
resume: null
dry_run: false
profile: false
hooks: {}
phases: {}
ramps: {}
tracker: null

train:
  max_steps: 300
  max_epochs: null
  max_tokens: null
  effective_batch_size: 32
  batch_size: null
  grad_accum: null
  drop_last: true
  clip_grad_norm: 1.0
  ema_decay: null
  time_limit: null
  init_from: null

lr_scaling:
  rule: linear
  reference_batch_size: 256
  base: null
  length_exponent: 0.3

param_groups:
  no_decay: true
  rules: []

hardware:
  device: auto
  processes: 1
  needs_launcher: false
  precision: auto
  compile: false
  deterministic: false
  threads: null
  workers: 0
  loss_scale: dynamic
  sync_batchnorm: auto
  find_unused_parameters: true
  grad_dtype: null
  timeout: 7200
  shard_size: null
  shard_modules: null
  recompute: false
  trust_optimizer: false

eval:
  every: 200
  metric: val/loss
  mode: null
  batch_size: null
  max_samples: null
  only: false
  metrics: {}
  patience: null
  predictions: false
  at_start: auto

log:
  every: 10
  diagnostics: false
  sample_tokens: 240

checkpoint:
  every: 200
  keep: 2

sweep:
  fail_fast: false

wandb:
  mode: auto
  project: null
  entity: null
  group: null
  name: null
  tags: []
  upload_best: false
  upload_samples: false

hydra:
  output_subdir: null  # Hydra would write over a run before we could refuse
  job:
    chdir: false
  job_logging:
    loggers:  # Hugging Face's client would log each of its requests
      httpx: {level: WARNING}
      httpx2: {level: WARNING}
