# A Hugging Face causal language model by name; needs transformers
_target_: trainer.models.hf.hf_causal_lm
name: distilbert/distilgpt2  # give data.tokenizer the same name
pretrained: true
vocab_size: null  # from the data
block_size: null  # from the data
