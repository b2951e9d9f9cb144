# The default launcher. Chosen in exptrain.yaml itself, it would silently win over a recipe's.
defaults:
  - override /hydra/launcher: cores
