{_target_: examples.self_distillation.dino.Network, width: 4, size: 8, prototypes: 6}
