"""Faster replacements for parts of the step. Each says when it applies, and is tested against the eager path."""
