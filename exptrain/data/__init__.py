"""Readers. Each has a `read` function that returns `Data`, and a file in conf/data/ that names it."""
