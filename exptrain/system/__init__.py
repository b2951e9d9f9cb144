"""What the operating system provides: processes, signals, limits on cores and memory, and files."""
