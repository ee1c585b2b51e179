# Token ids in nanoGPT's train.bin and val.bin: data.path=FOLDER
defaults:
  - override /task@_global_.task: language_model

_target_: trainer.data.tokens.tokens
path: null
test_path: null  # scored whole when the run has finished
dtype: uint16
vocab_size: null  # null: the tokenizer's size, else the largest id + 1
tokenizer: null  # the one that wrote the ids, to show samples as text
block_size: 64  # tokens per sample
val_fraction: null  # null: val.bin, or without one the last 10%; 0 for no validation
