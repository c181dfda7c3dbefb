"""Fuzzing of a backend with generated graphs, which stores one finding for each cause."""
