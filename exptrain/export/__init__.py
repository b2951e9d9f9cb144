"""Writes a run's best model as an MLflow model, and serves requests with it."""
