"""Expectation files: reading, applying, updating and checking them."""
