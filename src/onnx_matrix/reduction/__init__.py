"""Shrinking a failing case, and writing its bug report."""
