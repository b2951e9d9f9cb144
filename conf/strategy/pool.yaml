# @package _global_
# Each free worker takes the next sample, for samples that cannot be batched.
strategy:
  _target_: exptrain.strategies.pool.pool
  workers: null
  threads: null
  update: async

loader:
  collate: false
