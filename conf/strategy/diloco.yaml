# Like local_sgd, but the mean change in weights is applied by an outer SGD with Nesterov momentum.
_target_: exptrain.strategies.local_sgd.DiLoCo
workers: null
threads: null
transport: auto
learners: null
local_steps: 100
outer_lr: 0.7
outer_momentum: 0.9
