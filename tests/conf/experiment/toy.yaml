# @package _global_
defaults:
  - override /model: net
  - override /data: toy_tokens
  - override /hardware: cpu

train: {max_steps: 12, effective_batch_size: 8}
hardware: {precision: fp32, timeout: 240}  # ranks that hang shall fail their test
log: {every: 1}
eval: {every: 4}
checkpoint: {every: 4, keep: null}
wandb: {mode: disabled}

# Adam divides a gradient by its size plus eps. Where a gradient happens to cancel to near eps, its rounding error
# reaches the weight multiplied by about lr / eps. With eps = 1e-8 two correct runs can differ by 2e-5, here by 7e-7.
per_option:
  optimizer:
    adamw: {eps: 1.0e-3}
    gmuon: {eps: 1.0e-3}
