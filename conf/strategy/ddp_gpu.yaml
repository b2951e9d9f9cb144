# @package _global_
# Trains as ddp_cpu does, but through torch's DistributedDataParallel, with one worker per GPU.
strategy:
  _target_: exptrain.strategies.data_parallel.DataParallel
  workers: null
  threads: null

trainer:
  device: cuda
