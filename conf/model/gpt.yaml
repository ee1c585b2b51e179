# A small modern transformer: rotary positions, fused attention, no biases
_target_: trainer.models.gpt.GPT
n_layer: 4
n_head: 4
n_embd: 128
mlp_ratio: 4
dropout: 0.0
tie_embeddings: false
lookback: 0  # also embed this many earlier tokens at each position
token_shift: 0  # half of each MLP's input comes from this many earlier tokens
attention_every: 1  # the blocks in between have a wider MLP in place of attention
activation: gelu  # or relu2, the square of ReLU; or bilinear, a product of two projections
vocab_size: null  # null: from the data
