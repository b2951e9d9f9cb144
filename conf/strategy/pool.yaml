# @package _global_
# For samples that cannot be batched: whenever a worker is free, it takes the next sample.
strategy:
  _target_: exptrain.strategies.pool.pool
  workers: null
  threads: null
  update: async
  exact: true

loader:
  collate: false
