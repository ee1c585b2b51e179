# A Llama of transformers for bytes, from scratch
_target_: transformers.LlamaForCausalLM
config:
  _target_: transformers.LlamaConfig
  vocab_size: 256
  num_hidden_layers: 2
  hidden_size: 32
  intermediate_size: 96
  num_attention_heads: 2
  num_key_value_heads: 2
  tie_word_embeddings: false
  use_cache: false
