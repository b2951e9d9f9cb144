_target_: exptrain.data.cifar10.read
path: null
