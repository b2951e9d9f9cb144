_target_: exptrain.models.lenet.LeNet
input_shape: from_data
output_shape: from_data
channels: [6, 16]
hidden: [120, 84]
