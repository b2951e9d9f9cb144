# Sets the default launcher. If exptrain.yaml set it directly, it would silently override a recipe's choice.
defaults:
  - override /hydra/launcher: cores
