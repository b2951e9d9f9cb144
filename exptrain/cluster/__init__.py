"""One run on several hosts that torchrun or Slurm has started."""
