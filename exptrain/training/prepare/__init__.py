"""What happens once before training: a trial step, the data's fingerprint, and loading saved weights."""
