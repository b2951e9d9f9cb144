# @package _global_
defaults:
  - override /model: custom
  - override /data: custom
  - override /optimizer: adamw
  - override /scheduler: cosine
  - override /strategy: ddp_cpu

model:
  _target_: gpt.GPT
  context: 64
  width: 64
  heads: 4
  layers: 2

data:
  train:
    _target_: gpt.Passages
    folder: data/sst  # With the treebank's train.txt, dev.txt and test.txt.
    part: train
    context: ${model.context}
  val:
    _target_: gpt.Passages
    folder: ${data.train.folder}
    part: dev
    context: ${model.context}
  test:
    _target_: gpt.Passages
    folder: ${data.train.folder}
    part: test
    context: ${model.context}

task:
  step: gpt.step

hooks:
  after_validation: gpt.print_sample

optimizer:
  lr: 0.01

scheduler:
  warmup: 50

trainer:
  max_steps: 800
  batch_size: 16
  clip_grad_norm: 1.0
  validate_every_steps: 200
