# @package _global_
defaults:
  - override /model: custom
  - override /data: fashion_mnist
  - override /optimizer: adam
  - override /strategy: ddp_cpu

model:
  _target_: dcgan.DCGAN
  latent: 32
  width: 16

data:
  transforms:
    - ToTensor
    - Normalize: {mean: [0.5], std: [0.5]}

task:
  phases:
    discriminator:
      step: dcgan.discriminator_loss
      params: discriminator
    generator:
      step: dcgan.generator_loss
      params: generator

hooks:
  after_validation: dcgan.save_samples

optimizer:  # Each phase gets its own.
  lr: 0.001
  betas: [0.5, 0.999]

trainer:
  max_steps: 600
  batch_size: 64
  validate_every_steps: 150
  eval_samples: 256
