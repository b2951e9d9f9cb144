# Each batch is divided among the workers. Their gradients are summed for one optimizer step.
_target_: exptrain.strategies.synchronous.Synchronous
workers: null
threads: null
transport: auto
sync_batch_norm: null
shares: null
exact: true
