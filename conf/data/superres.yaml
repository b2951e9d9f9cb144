# A folder of images: training on patches, scoring on whole images.
_target_: exptrain.data.superres.read
path: ???
val_path: null
test_path: null
scale: 3
patch: 24  # In pixels of the small image.
stride: null  # As patch.
augment: true
shave: null  # As scale.
source: null
