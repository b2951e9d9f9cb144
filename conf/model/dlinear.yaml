_target_: exptrain.models.dlinear.DLinear
input_shape: from_data
output_shape: from_data
target_inputs: from_data
kernel: 25
