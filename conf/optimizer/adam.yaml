# null leaves torch's own default.
_target_: torch.optim.Adam
lr: 0.001
betas: null
eps: null
weight_decay: null
amsgrad: null
