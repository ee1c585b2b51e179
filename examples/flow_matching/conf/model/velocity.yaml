# A residual MLP over the encoder's latents
_target_: flow.Velocity
size: 128
width: 192
depth: 3
