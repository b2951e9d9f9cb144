# @package _global_
defaults:
  - override /data: superres
  - override /model: espcn
  - override /optimizer: adam
  - override /scheduler: onecycle
  - override /strategy: ddp_cpu

data:
  path: data/T91
  test_path: data/Set5
  source: >-
    T91 and Set5 are published at github.com/tegg89/SRCNN-Tensorflow, in Train and Test/Set5.
    Set data.path and data.test_path to these two folders.

split:
  val: 5

optimizer:
  lr: 0.003

trainer:
  epochs: 8
  batch_size: 16
  monitor: val/psnr
