# Every key with its default. Its comment is what --help and docs/config.md say of it. A primary config starts with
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

seed: 0  # fixes a configured model's initial weights, the data order, augmentation and dropout
resume: null  # a run folder or a mirror's URL to continue, a checkpoint to branch from, or auto
dry_run: false  # print the plan and stop, with no rank, GPU or job
profile: false  # print where an update's time goes, and write a trace
hooks: {}  # your code after an update or an evaluation, by name
phases: {}  # extra optimizers, by name
ramps: {}  # numbers that move with the step, by name
tracker: null  # an extra tracker beside W&B

train:
  max_steps: 300  # the length in updates
  max_epochs: null  # or in passes over the data
  max_tokens: null  # or in tokens, rounded up to whole updates
  effective_batch_size: 32  # samples per update, on any hardware
  batch_size: null  # the most samples in a micro-batch; null is the effective batch ÷ ranks, and auto is the most that fits in memory
  grad_accum: null  # micro-batches per rank and update, normally derived
  drop_last: true  # false makes an epoch's short last batch one correctly weighted update
  clip_grad_norm: 1.0  # global L2 norm over all trained parameters; null for none
  ema_decay: null  # keep averaged weights with this decay, which are evaluated as val_ema/* and saved
  skip_spikes: null  # skip an update whose loss or gradient norm is so many standard deviations above the recent mean
  weights_dtype: fp32  # weights that come in 16 bits are trained in fp32; given leaves them as they are
  time_limit: null  # seconds of this command, or of a sweep's job, after which the run saves and stops
  init_from: null  # start a new run from these weights
  max_samples: null  # train on a fixed draw of so many samples; null is all
  debug: null  # fast tries every part of the run in two updates; overfit trains on the first batch again and again
  rollout:
    samples: null  # for a task with a rollout: the training samples, such as prompts, that each rollout starts from
    batch_size: null  # the most of those in one call; the ranks take the calls in turn, and null makes one call
    updates: 1  # the updates that train on what one rollout has made

lr_scaling:
  rule: linear  # how optimizer.blr follows the batch: linear, sqrt or none
  reference_batch_size: 256  # the batch at which optimizer.blr is the learning rate
  base: null  # the smaller run whose hyperparameters are transferred to this one (muP), as the keys in which it differs
  length_exponent: 0.3  # the learning rate falls by this power of the length over the base's

param_groups:
  no_decay: true  # exempt gains, biases and what the model names from weight decay
  rules: []  # settings for the parameters that a glob matches; the first match wins

hardware:
  device: auto  # auto, cpu, cuda or mps
  processes: 1  # ranks on this machine; auto is one for each GPU
  needs_launcher: false  # refuse to start without torchrun or srun
  precision: auto  # fp32, or autocast in bf16 or fp16; auto is bf16 where it is native
  compile: auto  # torch.compile the model's blocks for training; auto does so on CUDA, for a run of three minutes or more
  cuda_graph: auto  # replay each update as one CUDA graph; auto needs a capturable model and task
  float8: false  # train the blocks' large linear layers in float8 (the float8 extra)
  deterministic: false  # use only torch's deterministic kernels
  threads: null  # CPU threads per rank; null shares the cores out
  workers: auto  # loader processes per rank; auto is a GPU's spare cores for data that prefers workers, else 0
  loss_scale: dynamic  # for fp16; or a fixed number
  sync_batchnorm: auto  # BatchNorm over all ranks' samples; auto is on without a train.batch_size
  find_unused_parameters: true  # false makes a parameter without a gradient an error
  grad_dtype: null  # bf16 or fp16 halves the bytes of gradients that the ranks exchange
  timeout: 7200  # seconds that a rank waits for others that prepare data, save or run a hook
  collective_timeout: 600  # seconds after which an exchange of tensors counts as hung
  shard_size: null  # the ranks over which one copy of the model is sharded, or all
  shard_modules: null  # globs for the blocks to shard, checkpoint and compile; null takes the repeated ones
  recompute: false  # activation checkpointing: compute each block's activations again in the backward pass
  trust_optimizer: false  # let an optimizer that is not known here work on shards
  planned_gpu: H100  # the GPU for which a dry run estimates the time
  planned_mfu: 0.4  # and the share of its peak FLOP/s that the run is taken to reach

eval:
  every: 200  # updates between evaluations, or epoch; null is after the last only
  metric: val/loss  # the objective of best.pt, plateau, searches and reports
  mode: null  # min or max; null follows from a metric that is known
  batch_size: null  # null is the micro-batch size
  max_samples: null  # validate on so many evenly spaced samples; null is all
  only: false  # evaluate the weights of resume or train.init_from into a new folder
  metrics: {}  # torchmetrics metrics over the whole set, by name
  patience: null  # finish after so many evaluations with no new best
  max_overlap: 0.05  # the largest share of a validation or test set that may have been used in other training
  predictions: false  # write what the task collects to predictions/
  at_start: auto  # also evaluate before the first update; auto does so for trained weights

log:
  every: 10  # updates between lines of metrics, of which the console shows only some; null is after the last only
  diagnostics: false  # also log the size of each group's updates
  sample_tokens: 240  # length of the text that is generated at the end; 0 for none

checkpoint:
  every: 200  # updates between checkpoints, or epoch; null is after the last only
  keep: 2  # how many of the newest to keep; null for all
  keep_every: null  # also save at multiples of this, and never remove those
  mirror: null  # an fsspec URL that holds a copy of the run folder
  exact_stream: true  # refuse to resume a stream that would go on with other samples

sweep:
  fail_fast: false  # stop a sweep at its first failed job

wandb:
  mode: auto  # online, offline or disabled; auto is online if you are logged in
  project: null  # W&B's project
  entity: null  # W&B's user or team
  group: null  # null is the sweep's name
  name: null  # null follows from the run folder or the swept keys
  tags: []  # W&B's tags
  upload_best: false  # upload the best checkpoint as an artifact
  upload_samples: false  # upload generated text and images of your data too

hydra:
  output_subdir: null  # Hydra would write over a run before we could refuse
  job:
    chdir: false
  job_logging:
    loggers:  # Hugging Face's client would log each of its requests
      httpx: {level: WARNING}
      httpx2: {level: WARNING}
