"""Copies runs from their folders to MLflow. Nothing else imports MLflow, and training never waits for it."""
