_target_: null
interval: epoch
warmup: null
