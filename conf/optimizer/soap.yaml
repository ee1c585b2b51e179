# Adam in the eigenbasis of Shampoo's factors (arXiv 2409.11321); needs the optimizers extra
_target_: pytorch_optimizer.SOAP
lr: null  # the peak learning rate, used as given
blr: null  # or that at lr_scaling.reference_batch_size, to be scaled
default_lr: {lr: 0.01, batch_size: 32, rule: sqrt}  # without lr or blr
weight_decay: 0.01  # decoupled from the gradient
betas: [0.95, 0.95]  # decays of the first and second moment
eps: 1.0e-8  # added to the root of the second moment
precondition_frequency: 10  # updates between two refreshes of the eigenbasis
max_precondition_dim: 10000  # a longer side, such as a vocabulary, is not rotated
scaling_rule: {batch: sqrt}  # for lr_scaling.base; none is known for the width
