# gmuon, with each neuron's update scaled by its running mean square (NorMuon, arXiv 2510.05491)
_target_: trainer.optim.NorMuon
lr: null  # the peak learning rate, used as given
blr: null  # or that at lr_scaling.reference_batch_size, to be scaled
default_lr: {lr: 0.012, batch_size: 32, rule: sqrt}  # without lr or blr
weight_decay: 0.0  # decoupled from the gradient
cautious_decay: false  # decay a weight only where the update also moves it towards zero
adamw_lr: null  # null: the same as lr
momentum: 0.95  # decay of the momentum
nesterov: true  # look ahead along the momentum
normuon_beta: 0.95  # decay of each neuron's mean square
betas: [0.9, 0.95]  # betas and eps are AdamW's alone
eps: 1.0e-8  # added to the root of the second moment
adjust_lr: rms_norm  # rms_norm, spectral_norm or null
matrices: hidden  # hidden or all_2d
split_qkv: false  # orthogonalise query, key and value apart
ns_coefficients_preset: POLAR_EXPRESS_COEFFICIENTS  # or YOU_COEFFICIENTS, or [[a, b, c], ...]
ns_dtype: auto  # auto, fp32, bf16 or fp16
ns_use_kernels: false  # needs the kernels extra and a Hopper or Blackwell GPU
momentum_dtype: null  # bf16 or fp16 halves the momentum's memory
