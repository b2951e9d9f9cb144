# Lowers the learning rate when the metric in trainer.monitor stops improving.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
interval: validation
warmup: null
factor: 0.1
patience: 10
threshold: null
min_lr: null
