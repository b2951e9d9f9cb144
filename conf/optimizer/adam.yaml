# A value of null uses torch's default.
_target_: torch.optim.Adam
lr: 0.001
betas: null
eps: null
weight_decay: null
amsgrad: null
