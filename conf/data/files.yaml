# A folder with one .pt or .npz file for each sample. See docs/arrays.md.
_target_: exptrain.data.files.read
path: ???
list: null
inputs: null
targets: null
memory_mb: null
baseline: null
source: null
