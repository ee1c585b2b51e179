# The ranks that torchrun or srun starts, on any number of machines
device: auto
needs_launcher: true
