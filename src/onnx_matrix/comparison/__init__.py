"""Compare the outputs of a backend with the expected outputs."""
