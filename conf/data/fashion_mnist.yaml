_target_: exptrain.data.mnist.read
name: FashionMNIST
path: null
augment: null  # Training only: [RandomHorizontalFlip]
transforms: null
train_transforms: null  # For training, in place of transforms.
