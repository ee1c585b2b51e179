# Two hidden layers
_target_: waves.WaveNet
width: 64
