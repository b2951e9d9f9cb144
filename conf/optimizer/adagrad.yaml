# A value of null uses torch's default.
_target_: torch.optim.Adagrad
lr: 0.01
lr_decay: null
weight_decay: null
initial_accumulator_value: null
eps: null
