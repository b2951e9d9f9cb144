# Sets the default launcher and logging. If exptrain.yaml set them directly, it would silently override a recipe's choice.
defaults:
  - override /hydra/launcher: cores
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none
