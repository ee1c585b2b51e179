_target_: torch.nn.Conv2d
in_channels: 2
out_channels: 3
kernel_size: 1
