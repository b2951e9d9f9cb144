# A folder of images for each class, either directly or inside train/, val/ and test/.
_target_: exptrain.data.image_folder.read
path: ???
val_path: null
test_path: null
size: null
color: auto
augment: null  # Training only, before transforms: [RandomHorizontalFlip, {RandomRotation: 10}]
transforms: null
train_transforms: null  # For training, in place of transforms.
cache_mb: null
source: null
