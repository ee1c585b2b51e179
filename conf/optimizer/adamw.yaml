# torch's AdamW, fused
_target_: trainer.optim.AdamW
lr: null
blr: null
default_lr: {lr: 0.003, batch_size: 32, rule: sqrt}  # without lr or blr
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1.0e-8
amsgrad: false
momentum_dtype: null  # bf16 or fp16 halves the first moment's memory
