"""Turns YAML files and overrides into typed, frozen settings. Nothing else imports Hydra."""
