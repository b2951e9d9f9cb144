# @package _global_
defaults:
  - override /model: custom
  - override /data: custom
  - override /optimizer: adamw
  - override /scheduler: linear
  - override /strategy: ddp_cpu

model:
  _target_: transformers.AutoModelForSequenceClassification.from_pretrained
  pretrained_model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
  num_labels: 2

data:
  classes: [negative, positive]
  train:
    _target_: reviews.Reviews
    folder: data/sst  # With the treebank's train.txt, dev.txt and test.txt.
    part: train
    encoder: ${model.pretrained_model_name_or_path}
    count: 640
  val:
    _target_: reviews.Reviews
    folder: ${data.train.folder}
    part: dev
    encoder: ${model.pretrained_model_name_or_path}
    count: 100
  test:
    _target_: reviews.Reviews
    folder: ${data.train.folder}
    part: test
    encoder: ${model.pretrained_model_name_or_path}
    count: 400
  prepare:
    _target_: reviews.Tokenize
    encoder: ${model.pretrained_model_name_or_path}

loader:
  collate_fn:
    _target_: transformers.DataCollatorWithPadding
    tokenizer:
      _target_: transformers.AutoTokenizer.from_pretrained
      pretrained_model_name_or_path: ${model.pretrained_model_name_or_path}

optimizer:
  lr: 2e-4

scheduler:
  warmup: 0.1

trainer:
  freeze: "*.embeddings"  # Half of the weights, and a few sentences hold few of the words.
  epochs: 1
  batch_size: 16
  clip_grad_norm: 1.0
  monitor: val/accuracy
