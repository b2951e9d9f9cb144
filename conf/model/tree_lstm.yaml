_target_: exptrain.models.tree_lstm.TreeLSTM
vocabulary: from_data
classes: from_data
embedding: 100
hidden: 100
dropout: 0.0
sparse: false  # Much faster, but few optimizers take it: adagrad does, and sgd.
