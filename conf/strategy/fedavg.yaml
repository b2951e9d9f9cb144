# Clients train on their own data. Their models are then averaged, weighted by their numbers of samples.
_target_: exptrain.strategies.fedavg.FedAvg
workers: null
threads: null
transport: auto
clients: null
partition: null
alpha: null
classes_per_client: null
local_epochs: 1
fraction: 1.0
proximal: null  # FedProx's μ.
server_optimizer: null  # {_target_: torch.optim.Adam, lr: 0.01}
keep_clients: false
