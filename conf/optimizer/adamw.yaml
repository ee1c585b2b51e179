# torch's AdamW, fused
_target_: trainer.optim.AdamW
lr: null  # the peak learning rate, used as given
blr: null  # or that at lr_scaling.reference_batch_size, to be scaled
default_lr: {lr: 0.003, batch_size: 32, rule: sqrt}  # without lr or blr
weight_decay: 0.01  # decoupled from the gradient
betas: [0.9, 0.999]  # decays of the first and second moment
eps: 1.0e-8  # added to the root of the second moment
amsgrad: false  # divide by the largest second moment so far
momentum_dtype: null  # bf16 or fp16 halves the first moment's memory
