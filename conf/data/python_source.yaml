# This interpreter's standard library source, as bytes; needs no download
defaults:
  - override /task@_global_.task: language_model

_target_: trainer.data.text.python_source
block_size: 64  # tokens per sample
val_fraction: 0.03  # held out from the end; 0 for no validation
test_path: null  # scored whole when the run has finished
