# @package _global_
# `ddp_cpu`'s steps through torch's DistributedDataParallel, with one rank for each GPU.
strategy:
  _target_: exptrain.strategies.data_parallel.DataParallel
  workers: null
  threads: null

trainer:
  device: cuda
