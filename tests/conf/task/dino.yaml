{_target_: examples.self_distillation.dino.Dino, temperature: 0.1, momentum: 0.5}
