# Token ids in nanoGPT's train.bin and val.bin, or in shards: data.path=FOLDER or GLOB
defaults:
  - override /task@_global_.task: language_model

_target_: trainer.data.tokens.tokens
path: null
val_path: null  # validate on these files
test_path: null  # scored whole when the run has finished
dtype: uint16
vocab_size: null  # null: the tokenizer's size, else the largest id + 1
tokenizer: null  # the one that wrote the ids, to show samples as text
block_size: 64  # tokens per sample
val_fraction: null  # null: the files named val, or without any the last 10%; 0 for no validation
mask_documents: false  # true: no token attends to an earlier document
end_token: null  # the id between documents, for those masks; null: the tokenizer's
all_files: false  # true: train on files whose names merely mention val, dev or test
