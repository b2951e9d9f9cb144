_target_: exptrain.data.cifar10.read
path: null
augment: null  # Training only: [{RandomCrop: {size: 32, padding: 4}}, RandomHorizontalFlip]
transforms: null
train_transforms: null  # For training, in place of transforms.
