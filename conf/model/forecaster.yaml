_target_: exptrain.models.forecaster.Forecaster
input_shape: from_data
output_shape: from_data
target_inputs: from_data
hidden: [256, 128]
dropout: 0.0
