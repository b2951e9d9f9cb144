# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: mlp
  - override /scheduler: cosine
  - override /strategy: ddp_cpu

optimizer:
  lr: 0.05

trainer:
  epochs: 12
  batch_size: 128
  monitor: val/accuracy
