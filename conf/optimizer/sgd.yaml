# A value of null uses torch's default.
_target_: torch.optim.SGD
lr: 0.02
momentum: 0.9
dampening: null
weight_decay: null
nesterov: null
