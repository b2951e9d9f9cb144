_target_: exptrain.models.conv1d.Conv1d
input_shape: from_data
output_shape: from_data
channels: [32, 32]
kernel_size: 5
layout: auto
head: auto
dropout: 0.0
