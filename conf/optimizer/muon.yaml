# Muon by plain Newton-Schulz for matrices, Nesterov Adam for the rest (ELF)
_target_: trainer.optim.Muon
lr: null  # the peak learning rate, used as given
blr: null  # or that at lr_scaling.reference_batch_size, to be scaled
default_lr: {lr: 0.032, batch_size: 32, rule: sqrt}  # without lr or blr
weight_decay: 0.0  # decoupled from the gradient
adamw_lr: null  # null: the same as lr
momentum: 0.95  # decay of the momentum
betas: [0.9, 0.999]  # betas and eps are Adam's alone
eps: 1.0e-8  # added to the root of the second moment
matrices: hidden  # hidden or all_2d
split_qkv: false  # orthogonalise query, key and value apart
ns_dtype: fp32  # auto, fp32, bf16 or fp16
momentum_dtype: null  # bf16 or fp16 halves the momentum's memory
