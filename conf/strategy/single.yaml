# One process, on `workers` threads.
_target_: exptrain.strategies.synchronous.Single
workers: null
