_target_: torch.optim.lr_scheduler.CosineAnnealingLR
interval: step
T_max: null  # The whole run.
eta_min: null
