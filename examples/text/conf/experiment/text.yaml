# @package _global_
defaults:
  - override /model: custom
  - override /data: custom
  - override /optimizer: adamw
  - override /scheduler: onecycle
  - override /strategy: ddp_cpu

model:
  _target_: transformer.Transformer
  width: 64
  heads: 4
  layers: 2
  longest: ${data.train.longest}

data:
  train:
    _target_: sentences.Sentences
    longest: 80

loader:
  collate_fn: sentences.pad

task:
  step: transformer.step
  metrics:
    perplexity:
      _target_: torchmetrics.text.Perplexity
      ignore_index: 0

optimizer:
  lr: 0.01

trainer:
  epochs: 6
  batch_size: 16
  clip_grad_norm: 1.0
  monitor: val/perplexity
