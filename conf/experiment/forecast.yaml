# @package _global_
defaults:
  - override /data: timeseries
  - override /split: chronological
  - override /model: dlinear
  - override /optimizer: adam
  - override /scheduler: cosine

data:
  path: data/ETTh1.csv
  source: ETTh1.csv is published at https://github.com/zhouhaoyi/ETDataset, in ETT-small. Set data.path to your copy.
  time: date
  window: 336
  horizon: 96

split:
  train: 8640
  val: 2880
  test: 2880

optimizer:
  lr: 0.0003

trainer:
  epochs: 10
  batch_size: 32
