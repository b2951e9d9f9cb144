# Copies of the model train separately, and their weights are averaged every `local_steps` steps.
_target_: exptrain.strategies.local_sgd.LocalSGD
workers: null
threads: null
transport: auto
learners: null
local_steps: 8
