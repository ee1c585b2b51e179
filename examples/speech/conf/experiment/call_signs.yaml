# @package _global_
# Fine-tunes whisper-tiny, and scores it by the word error rate of the text that it generates
defaults:
  - override /model: whisper
  - override /task: transcribe
  - override /data: call_signs

optimizer: {lr: 1.0e-4}
train: {max_steps: 60, effective_batch_size: 8}
eval:
  every: 15
  at_start: true
  predictions: true
  metric: val/wer
  metrics:
    wer: {_target_: torchmetrics.text.WordErrorRate}
log: {every: 5}
