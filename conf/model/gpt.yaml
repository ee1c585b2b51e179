# A small modern transformer: rotary positions, fused attention, no biases
_target_: trainer.models.gpt.GPT
n_layer: 4  # blocks
n_head: 4  # attention heads
n_kv_head: null  # fewer heads for keys and values, as in grouped-query attention
n_embd: 128  # the width
mlp_ratio: 4  # the MLP's width over n_embd
dropout: 0.0  # on each block's outputs
tie_embeddings: false  # the head shares the weight of the embedding
lookback: 0  # also embed this many earlier tokens at each position
token_shift: 0  # half of each MLP's input comes from this many earlier tokens
attention_every: 1  # the blocks in between have a wider MLP in place of attention
activation: gelu  # or relu2, the square of ReLU; or bilinear, a product of two projections
vocab_size: null  # null: from the data
