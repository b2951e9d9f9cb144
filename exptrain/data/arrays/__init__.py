"""What the readers of `.pt`, `.npz` and HDF5 files share."""
