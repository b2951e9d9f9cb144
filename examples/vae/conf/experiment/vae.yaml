# @package _global_
defaults:
  - override /model: custom
  - override /data: custom
  - override /optimizer: adam
  - override /strategy: ddp_cpu

model:
  _target_: vae.VAE
  width: 128
  latent: 8

data:
  train:
    _target_: vae.Digits

task:
  step:
    _target_: vae.step
    beta: 1.0

optimizer:
  lr: 0.003

trainer:
  epochs: 60
  batch_size: 64
