_target_: exptrain.models.espcn.ESPCN
input_shape: from_data
output_shape: from_data
channels: [64, 32]
activation: relu
residual: true
