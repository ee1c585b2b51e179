# torch's AdamW, fused
_target_: trainer.optim.AdamW
lr: null
blr: 0.016
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1.0e-8
amsgrad: false
momentum_dtype: null  # bf16 or fp16 halves the first moment's memory
