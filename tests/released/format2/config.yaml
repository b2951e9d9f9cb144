choices:
  strategy: ddp_cpu
  data: digits
  split: auto
  model: cnn
  task: auto
  optimizer: sgd
  scheduler: cosine
seed: 0
split:
  train: 160
  val: null
  test: null
  seed: 0
  kind: auto
task:
  loss: null
  step: null
  outputs: logits
  metrics: null
  whole_batch: false
  prediction_key: null
  phases: null
  kind: auto
hooks:
  before_epoch: null
  after_step: null
  after_validation: null
trainer:
  epochs: 10
  max_steps: 25
  max_time: 0.01s
  batch_size: 16
  accumulate: 1
  shuffle: true
  weights: null
  skip_weights: null
  freeze: null
  unfreeze: null
  device: cpu
  precision: fp64
  speedups: true
  channels_last: true
  compile: false
  clip_grad_norm: null
  ema: 0.9
  validate_every_epochs: 1
  validate_every_steps: null
  eval_samples: null
  monitor: val/loss
  mode: null
  patience: null
  best: null
  keep: null
  log_every_steps: 50
  checkpoint_every_steps: null
  checkpoint_every_seconds: 120
  timeout: 600
  max_restarts: 0
  memory_gb: null
  check_data: true
loader:
  workers: 0
  depth: null
  collate: true
  collate_fn: null
  sampler: null
tracking:
  enabled: false
  uri: null
  experiment: exptrain
  run_name: null
  wait: 60
data:
  _target_: exptrain.data.digits.read
model:
  _target_: exptrain.models.cnn.CNN
  input_shape: from_data
  output_shape: from_data
  channels:
  - 2
  hidden: 4
  dropout: 0.0
  batch_norm: true
optimizer:
  _target_: torch.optim.SGD
  lr: 0.02
  momentum: 0.9
  dampening: null
  weight_decay: null
  nesterov: null
scheduler:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR
  interval: step
  warmup: 3
  T_max: null
  eta_min: null
strategy:
  _target_: exptrain.strategies.synchronous.Synchronous
  workers: null
  threads: null
  transport: auto
  sync_batch_norm: null
  shares: null
  exact: true
