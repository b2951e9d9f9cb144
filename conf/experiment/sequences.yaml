# @package _global_
defaults:
  - override /data: hdf5
  - override /model: rnn
  - override /task: binary
  - override /optimizer: adam
  - override /scheduler: cosine
  - override /strategy: prefetch

data:
  path: data/sequences.h5
  inputs: X
  targets: Y
  shape: [256, 25]
  source: >-
    Set data.path to your HDF5 file with X and Y, or write a made-up one with examples/make_sequences.py
    from exptrain's repository.

model:
  hidden: 32

optimizer:
  lr: 0.01

trainer:
  epochs: 3
  batch_size: 64
  clip_grad_norm: 1.0
