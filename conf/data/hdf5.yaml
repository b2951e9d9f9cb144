# HDF5 data sets with a row for each sample. See docs/arrays.md.
_target_: exptrain.data.hdf5.read
path: ???
inputs: null
targets: null
shape: null
val_inputs: auto
val_targets: auto
test_inputs: auto
test_targets: auto
buffer_mb: 64
source: null
