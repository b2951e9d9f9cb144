choices:
  strategy: ddp_cpu
  data: digits
  split: auto
  model: mlp
  task: auto
  optimizer: adamw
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
  kind: auto
trainer:
  epochs: 3
  batch_size: 16
  shuffle: true
  precision: fp64
  channels_last: true
  clip_grad_norm: null
  validate_every_epochs: 1
  monitor: val/loss
  mode: null
  patience: null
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
tracking:
  enabled: false
  uri: null
  experiment: exptrain
  run_name: null
  wait: 60
data:
  _target_: exptrain.data.digits.read
model:
  _target_: exptrain.models.mlp.MLP
  input_shape: from_data
  output_shape: from_data
  hidden: 4
  dropout: 0.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
  betas: null
  eps: null
  weight_decay: null
  amsgrad: null
scheduler:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR
  interval: step
  T_max: null
  eta_min: null
strategy:
  _target_: exptrain.strategies.synchronous.Synchronous
  workers: 2
  threads: null
  transport: auto
