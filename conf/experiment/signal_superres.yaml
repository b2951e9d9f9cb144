# @package _global_
defaults:
  - override /data: files
  - override /model: conv1d
  - override /task: regression
  - override /optimizer: sgd
  - override /scheduler: step
  - override /strategy: hogwild

data:
  path: data/signals
  list: ID_list.txt
  baseline: interpolation
  source: >-
    Set data.path to your folder of .pt pairs, or write a made-up one with examples/make_signals.py
    from exptrain's repository.

split:
  train: 0.8
  val: 0.1
  test: 0.1

optimizer:
  lr: 0.2
  momentum: 0.0

scheduler:
  step_size: 20
  gamma: 0.5

trainer:
  epochs: 60
  batch_size: 32
  precision: fp64
  validate_every_epochs: 20
  # With many workers, gradients are stale. Momentum or unclipped steps would overshoot and leave dead ReLUs.
  clip_grad_norm: 0.03
