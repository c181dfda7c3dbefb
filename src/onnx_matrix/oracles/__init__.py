"""Sources of expected outputs."""
