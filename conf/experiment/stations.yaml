# @package _global_
defaults:
  - override /data: timeseries
  - override /model: rnn
  - override /optimizer: adam
  - override /scheduler: cosine
  - override /strategy: fedavg

data:
  path: data/beijing
  source: >-
    The files PRSA_Data_*.csv are published as "Beijing Multi-Site Air Quality" in the UCI Machine Learning
    Repository, https://archive.ics.uci.edu. Set data.path to their folder.
  time: [year, month, day, hour]
  group: station
  targets: PM2.5
  window: 24
  horizon: 24

model:
  hidden: 32

optimizer:
  lr: 0.002

trainer:
  epochs: 5
  batch_size: 256
