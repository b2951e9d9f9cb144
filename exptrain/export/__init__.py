"""The best model as an MLflow model: writing it, and answering with it."""
