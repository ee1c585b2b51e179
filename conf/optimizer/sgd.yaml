# torch's SGD with momentum, fused
_target_: trainer.optim.SGD
lr: null
blr: 1.0
weight_decay: 0.0
momentum: 0.9
dampening: 0.0
nesterov: false
momentum_dtype: null  # bf16 or fp16 halves the momentum's memory
