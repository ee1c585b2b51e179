# A multilayer perceptron for vectors, images or tokens
_target_: trainer.models.mlp.MLP
width: 256
depth: 2
dropout: 0.0
in_features: null  # null: from the data
out_features: null
vocab_size: null
