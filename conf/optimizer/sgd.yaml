# torch's SGD with momentum, fused
_target_: trainer.optim.SGD
lr: null
blr: null
default_lr: {lr: 0.5, batch_size: 32, rule: linear}  # without lr or blr
weight_decay: 0.0
momentum: 0.9
dampening: 0.0
nesterov: false
momentum_dtype: null  # bf16 or fp16 halves the momentum's memory
