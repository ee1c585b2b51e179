{_target_: examples.contrastive.clip.Clip, word_dropout: 0.5}
