_target_: exptrain.data.mnist.read
name: MNIST
path: null
standardise: null  # false gives pixels from 0 to 1.
augment: null  # Training only: [{RandomCrop: {size: 28, padding: 2}}]
transforms: null
train_transforms: null  # For training, in place of transforms.
