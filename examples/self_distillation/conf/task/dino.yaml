# Self-distillation. The engine passes the new model, which the teacher copies
_target_: dino.Dino
temperature: 0.02
momentum: 0.98
