# The symmetric contrastive loss over the whole batch
_target_: clip.Clip
word_dropout: 0.5
