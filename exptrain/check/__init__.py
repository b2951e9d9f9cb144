"""`exptrain check`: a short run of a config, compared with a plain PyTorch loop."""
