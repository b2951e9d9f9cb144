# Trains in one process. `workers` is its number of threads.
_target_: exptrain.strategies.synchronous.Single
workers: null
