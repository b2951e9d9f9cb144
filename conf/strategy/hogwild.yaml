# All workers update one shared copy of the weights, without locks.
_target_: exptrain.strategies.hogwild.Hogwild
workers: null
threads: null
