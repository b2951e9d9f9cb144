_target_: torch.optim.lr_scheduler.CosineAnnealingLR
interval: step
warmup: null
T_max: null  # null means the rest of the run, after the warm-up.
eta_min: null
