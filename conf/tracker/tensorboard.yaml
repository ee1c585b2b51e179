# Event files in the run's tensorboard/ folder; needs the `tensorboard` extra
_target_: trainer.tracking.tensorboard.TensorBoard
