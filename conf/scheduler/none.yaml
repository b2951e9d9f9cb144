_target_: null
interval: epoch
