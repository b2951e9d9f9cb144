_target_: exptrain.training.optim.schedulers.LinearDecay
interval: step
warmup: null
total_steps: null  # null means the rest of the run, after the warm-up.
end_factor: 0.0
