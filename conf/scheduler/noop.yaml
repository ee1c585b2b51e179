# The peak rate throughout
_target_: trainer.schedules.noop
