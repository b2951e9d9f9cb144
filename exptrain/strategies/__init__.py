"""Strategies: who shares weights, how long a turn is, and what a merge does."""
