# Workers share out each batch, sum their gradients and step once.
_target_: exptrain.strategies.synchronous.Synchronous
workers: null
threads: null
transport: auto
