# Any Dataset: data.train._target_=mine.Signals data.train.root=signals
_target_: exptrain.data.custom.read
train: ???
val: null
test: null
classes: null
prepare: null  # For predict and export: a function from one raw input, such as a line of text, to a sample.
encoding: null  # Of the text file for predict.
cache: false
max_samples: null  # Of an IterableDataset.
