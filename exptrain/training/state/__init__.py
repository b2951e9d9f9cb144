"""Noticing, undoing and copying what a model changes in itself: its tensors, and its Python attributes."""
