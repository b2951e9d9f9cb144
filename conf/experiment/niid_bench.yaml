# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: lenet
  - override /optimizer: sgd
  - override /strategy: fedavg

data:
  standardise: false

optimizer:
  lr: 0.01
  momentum: 0.9
  weight_decay: 1e-5

strategy:
  clients: 10
  partition: dirichlet_capped
  local_epochs: 10

trainer:
  epochs: 500  # 50 rounds
  batch_size: 64
  monitor: val/accuracy
