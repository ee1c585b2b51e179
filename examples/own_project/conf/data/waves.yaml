# Samples of the chosen signal
train:
  _target_: waves.samples
  size: 2048
  seed: 0
  frequency: ${signal.frequency}
  sharpness: ${signal.sharpness}
val:
  _target_: waves.samples
  size: 256
  seed: 1
  frequency: ${signal.frequency}
  sharpness: ${signal.sharpness}
