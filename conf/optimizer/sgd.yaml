# torch's SGD with momentum, fused
_target_: trainer.optim.SGD
lr: null  # the peak learning rate, used as given
blr: null  # or that at lr_scaling.reference_batch_size, to be scaled
default_lr: {lr: 0.5, batch_size: 32, rule: linear}  # without lr or blr
weight_decay: 0.0  # added to the gradient
momentum: 0.9  # decay of the momentum
dampening: 0.0  # as in torch's SGD
nesterov: false  # look ahead along the momentum
momentum_dtype: null  # bf16 or fp16 halves the momentum's memory
