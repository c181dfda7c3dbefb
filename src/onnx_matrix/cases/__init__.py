"""Test cases: their sources, their storage, and their selection for a run."""
