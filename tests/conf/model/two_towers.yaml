{_target_: examples.contrastive.clip.TwoTowers, width: 2, size: 8, dropout: 0.1}
