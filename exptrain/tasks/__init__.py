"""Tasks: how a prediction is compared with its target, and the metrics that sum up a part."""
