"""Chooses generated graphs for the suites `contrib`, `ml` and `coverage`."""
