_target_: exptrain.data.mnist.read
name: MNIST
path: null
