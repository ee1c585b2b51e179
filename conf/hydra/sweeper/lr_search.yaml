# An Optuna search over the rate and the weight decay (extra: optuna)
defaults:
  - optuna

n_trials: 20
n_jobs: 1
sampler:
  seed: 0
  n_startup_trials: 6
params:
  optimizer.lr: tag(log, interval(1e-4, 1e-1))
  optimizer.weight_decay: interval(0.0, 0.2)
