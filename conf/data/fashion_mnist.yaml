_target_: exptrain.data.mnist.read
name: FashionMNIST
path: null
augment: null  # Training only: [RandomHorizontalFlip]
