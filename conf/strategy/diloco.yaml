# As local_sgd, with an outer Nesterov optimizer on the mean change.
_target_: exptrain.strategies.local_sgd.DiLoCo
workers: null
threads: null
transport: auto
learners: null
local_steps: 100
outer_lr: 0.7
outer_momentum: 0.9
