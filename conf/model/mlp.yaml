_target_: exptrain.models.mlp.MLP
input_shape: from_data
output_shape: from_data
hidden: [256, 128]
dropout: 0.0
