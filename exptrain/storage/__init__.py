"""A run's folder on disk, its lock, and the events that are written into it."""
