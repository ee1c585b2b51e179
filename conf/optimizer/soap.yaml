# Adam in the eigenbasis of Shampoo's factors (arXiv 2409.11321); needs the optimizers extra
_target_: pytorch_optimizer.SOAP
lr: null
blr: 0.048
weight_decay: 0.01
betas: [0.95, 0.95]
eps: 1.0e-8
precondition_frequency: 10  # updates between two refreshes of the eigenbasis
max_precondition_dim: 10000  # a longer side, such as a vocabulary, is not rotated
