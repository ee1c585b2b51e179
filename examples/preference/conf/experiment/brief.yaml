# Teaches a chat model to prefer a brief answer to a wordy one
defaults:
  - override /model: hf_causal_lm
  - override /data: pairs
  - override /task: dpo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 8
optimizer:
  lr: 8.0e-4
train:
  max_epochs: 3
  effective_batch_size: 8
eval:
  every: 5
log:
  every: 5
