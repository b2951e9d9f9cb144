"""Using a trained run: loading its best model, evaluating it, and predicting with it."""
