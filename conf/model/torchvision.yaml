_target_: exptrain.models.torchvision.classifier
name: resnet18
input_shape: from_data
output_shape: from_data
weights: null  # Or the name of pretrained ones, such as DEFAULT.
arguments: null  # For torchvision's builder, such as {dropout: 0.5}.
