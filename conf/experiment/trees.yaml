# @package _global_
defaults:
  - override /data: trees
  - override /model: tree_lstm
  - override /optimizer: adagrad
  - override /strategy: pool

data:
  path: data/sst
  source: >-
    The Stanford Sentiment Treebank is published at github.com/bogatyy/cs224d, in assignment3/trees.
    Set data.path to the folder with train.txt, dev.txt and test.txt.

model:
  dropout: 0.5
  sparse: true

optimizer:
  lr: 0.05

trainer:
  epochs: 4
  batch_size: 25
  monitor: val/accuracy
