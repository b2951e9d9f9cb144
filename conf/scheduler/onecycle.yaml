_target_: torch.optim.lr_scheduler.OneCycleLR
interval: step
max_lr: ${optimizer.lr}
total_steps: null  # null means the length of the whole run.
pct_start: null
div_factor: null
final_div_factor: null
