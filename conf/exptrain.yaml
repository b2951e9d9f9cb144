# Every key is described in docs/configuration.md.
defaults:
  - _self_
  - data: digits
  - split: auto
  - model: mlp
  - task: auto
  - optimizer: sgd
  - scheduler: none
  - strategy: single
  - default_launcher
  - experiment: null

seed: 0

split:
  train: null
  val: null
  test: null
  seed: 0
  per_site: true

task:
  loss: null
  step: null
  outputs: logits
  metrics: null
  whole_batch: false
  prediction_key: null
  phases: null

hooks:
  before_epoch: null
  after_step: null
  after_validation: null

trainer:
  epochs: 10
  max_steps: null
  max_time: null
  batch_size: 64
  accumulate: 1
  shuffle: true
  weights: null
  skip_weights: null
  freeze: null
  unfreeze: null
  device: cpu
  precision: fp32
  speedups: true
  channels_last: true
  compile: auto
  clip_grad_norm: null
  ema: null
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
  autobatch: false

tracking:
  enabled: true
  uri: null
  experiment: exptrain
  run_name: null
  wait: 60

search:
  trials: null
  space: null
  seed: 0
  seeds: 1
  prune: true
  startup_trials: 5
  warmup_epochs: 1

hydra:
  output_subdir: null
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-sweep
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
