_target_: torch.optim.lr_scheduler.OneCycleLR
interval: step
warmup: null
max_lr: ${optimizer.lr}
total_steps: null  # null means the rest of the run, after the warm-up.
pct_start: null
div_factor: null
final_div_factor: null
