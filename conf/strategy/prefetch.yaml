# @package _global_
# Like single, but a second process loads the next batches during training.
strategy:
  _target_: exptrain.strategies.synchronous.Single
  workers: null

loader:
  workers: 1
