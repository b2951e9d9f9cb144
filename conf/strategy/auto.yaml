# ddp_cpu, in the layout of workers, threads and loaders that measures fastest on `workers` cores.
_target_: exptrain.strategies.synchronous.OnOneHost
workers: null
threads: null
