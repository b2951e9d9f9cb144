_target_: exptrain.models.rnn.RNN
input_shape: from_data
output_shape: from_data
cell: lstm
hidden: 64
layers: 1
dropout: 0.0
