"""Which optimisers and kernels of a backend the cases reach. No verdict depends on it."""
