# @package _global_
# PPO on CartPole, which counts as solved at a return of 475
defaults:
  - override /scheduler: linear
  - override /model: actor_critic
  - override /task: ppo
  - override /data: episodes

optimizer: {lr: 1.0e-3, weight_decay: 0}
scheduler: {warmup_steps: 0}
train:
  max_steps: 2000
  effective_batch_size: 256
  rollout: {samples: 16, batch_size: 8, updates: 50}  # 16 episodes, and then 50 updates on their steps
eval: {every: 200, metric: val/return}
checkpoint: {every: 500}
log: {every: 50}
hardware: {precision: fp32}
