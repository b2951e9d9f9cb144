"""The packaged Hydra configuration, installed as `exptrain.conf`."""
