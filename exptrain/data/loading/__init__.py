"""From a data set's rows to the batches that a model takes."""
