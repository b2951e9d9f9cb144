_target_: exptrain.data.cifar10.read
path: null
augment: null  # Training only: [{RandomCrop: {size: 32, padding: 4}}, RandomHorizontalFlip]
