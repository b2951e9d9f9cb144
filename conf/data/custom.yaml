# Any Dataset: data.train._target_=mine.Signals data.train.root=signals
_target_: exptrain.data.custom.read
train: ???
val: null
test: null
classes: null
cache: false
max_samples: null  # Of an IterableDataset.
