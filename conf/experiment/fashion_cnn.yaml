# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: cnn
  - override /optimizer: adamw
  - override /scheduler: onecycle
  - override /strategy: ddp_cpu

model:
  dropout: 0.25

optimizer:
  lr: 0.003

trainer:
  epochs: 8
  batch_size: 128
  monitor: val/accuracy
