# DistilBERT, with a learning rate that falls by a fifth from each layer to the one below
defaults:
  - override /model: distilbert
  - override /data: messages
  - override /task: classification

optimizer:
  lr: 1.0e-4
param_groups:
  rules:
    - {name: layer_5, match: "*.layer.5.*", lr_scale: 0.8}
    - {name: layer_4, match: "*.layer.4.*", lr_scale: 0.64}
    - {name: layer_3, match: "*.layer.3.*", lr_scale: 0.512}
    - {name: layer_2, match: "*.layer.2.*", lr_scale: 0.41}
    - {name: layer_1, match: "*.layer.1.*", lr_scale: 0.328}
    - {name: layer_0, match: "*.layer.0.*", lr_scale: 0.262}
    - {name: embeddings, match: "*.embeddings.*", lr_scale: 0.21}
train:
  max_epochs: 4
  effective_batch_size: 16
eval:
  every: 8
  predictions: true
