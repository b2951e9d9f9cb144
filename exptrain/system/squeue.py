from exptrain.system.slurm import own_job as own_job  # For tracking/tracker.py.
