# @package _global_
defaults:
  - override /model: custom
  - override /data: custom
  - override /optimizer: adam
  - override /strategy: ddp_cpu

model:
  _target_: model.Net
  width: 64
  classes: 3

data:
  train:
    _target_: dataset.Spirals
    count: 4000
    arms: 3

optimizer:
  lr: 0.003

trainer:
  epochs: 10
  batch_size: 64
