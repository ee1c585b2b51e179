# Flow matching on the principal components of Fashion-MNIST
_target_: flow.FlowMatching
encoder:
  _target_: flow.PrincipalComponents
  data:
    _target_: trainer.data.image_sets.fashion_mnist
    path: ${data.path}
    crop_padding: 0
    mean: ${data.mean}
    std: ${data.std}
  size: ${model.size}
  fit_samples: 10000
label_dropout: 0.1
