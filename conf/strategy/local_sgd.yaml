# Workers take some steps apart, and are then averaged.
_target_: exptrain.strategies.local_sgd.LocalSGD
workers: null
threads: null
transport: auto
learners: null
local_steps: 8
