_target_: torch.optim.lr_scheduler.CosineAnnealingLR
interval: step
T_max: null  # null means the length of the whole run.
eta_min: null
