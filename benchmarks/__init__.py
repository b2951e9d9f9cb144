"""Measurements of exptrain beside what users would run instead. See docs/speed.md."""
