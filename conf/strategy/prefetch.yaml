# @package _global_
# `single`, with a process that loads the next batches meanwhile.
strategy:
  _target_: exptrain.strategies.synchronous.Single
  workers: null

loader:
  workers: 1
