"""Many runs: planned, packed onto the cores, resumed and compared."""
