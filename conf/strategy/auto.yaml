# Times ddp_cpu with different numbers of workers, threads and loaders on `workers` cores, and trains with the fastest.
_target_: exptrain.strategies.synchronous.OnOneHost
workers: null
threads: null
sync_batch_norm: null
exact: true
