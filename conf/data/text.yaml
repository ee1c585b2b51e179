# Your own text, JSON Lines, CSV, TSV or Parquet: data.path=FILE, FOLDER or GLOB
defaults:
  - override /task@_global_.task: language_model

_target_: trainer.data.text.text
path: null
val_path: null  # validate on this in place of the end of path
test_path: null  # scored whole when the run has finished
all_files: false  # true also trains on files with names such as valid or test
tokenizer: bytes  # bytes, chars, or a Hugging Face name or folder
block_size: 64  # tokens per sample
val_fraction: 0.1  # held out from the end; 0 for no validation
text_field: text  # the field or column, in files of rows
mask_documents: false  # true: no token attends to an earlier document
