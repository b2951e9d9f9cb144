# @package _global_
defaults:
  - override /model: custom
  - override /data: custom
  - override /optimizer: adam
  - override /scheduler: cosine
  - override /strategy: ddp_cpu

model:
  _target_: torchvision.models.resnet18
  num_classes: 10

data:
  train:
    _target_: garments.Garments
    folder: /usr/share/datasets/fashion-mnist  # From Debian's dataset-fashion-mnist.
    part: train
    count: 2000
    size: 64
  test:
    _target_: garments.Garments
    folder: ${data.train.folder}
    part: t10k
    count: 1000
    size: ${data.train.size}

optimizer:
  lr: 0.01

trainer:
  weights: weights/model.safetensors
  skip_weights: fc
  freeze: "*"
  unfreeze: fc
  epochs: 3
  batch_size: 64
  monitor: val/accuracy
