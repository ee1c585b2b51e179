# @package _global_
defaults:
  - override /model: net
  - override /data: toy_tokens
  - override /hardware: cpu

train: {max_steps: 12, effective_batch_size: 8}
hardware: {precision: fp32}
log: {every: 1}
eval: {every: 4}
checkpoint: {every: 4, keep: null}
wandb: {mode: disabled}
