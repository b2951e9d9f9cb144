# Follows trainer.monitor.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
interval: validation
factor: 0.1
patience: 10
threshold: null
min_lr: null
