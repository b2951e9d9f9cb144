# Submits each run as a Slurm job. It takes every key of Hydra's submitit_slurm; see docs/slurm.md.
defaults:
  - submitit_slurm

submitit_folder: ${hydra.sweep.dir}/slurm
max_num_timeout: 100
stderr_to_stdout: true
