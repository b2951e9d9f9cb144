"""What `table` and `timeseries` share: from files as people save them to tensors, and back."""
