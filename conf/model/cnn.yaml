_target_: exptrain.models.cnn.CNN
input_shape: from_data
output_shape: from_data
channels: [32, 64]
hidden: 128
dropout: 0.0
batch_norm: false
