# Submitit's Slurm launcher, with a GPU per rank, requeued at the time limit too
defaults:
  - submitit_slurm

gpus_per_node: ${hardware.processes}
cpus_per_task: 8
max_num_timeout: 1000
signal_delay_s: 300  # for the save
