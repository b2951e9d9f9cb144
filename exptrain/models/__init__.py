"""Built-in models: plain `nn.Module`s that take their sizes from the data."""
