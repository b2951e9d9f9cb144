_target_: exptrain.data.mnist.read
name: FashionMNIST
path: null
standardise: null  # false gives pixels from 0 to 1.
augment: null  # Training only: [RandomHorizontalFlip]
transforms: null
train_transforms: null  # For training, in place of transforms.
