# Your own text, JSON Lines, CSV, TSV or Parquet: data.path=FILE, FOLDER or GLOB
defaults:
  - override /task@_global_.task: language_model

_target_: trainer.data.text.text
path: null
tokenizer: bytes  # bytes, chars, or a Hugging Face name or folder
block_size: 64  # tokens per sample
val_fraction: 0.1  # held out from the end; 0 for no validation
text_field: text  # the field or column, in files of rows
