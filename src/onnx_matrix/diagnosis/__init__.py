"""Diagnosis of a failing case: the release that changed it, and the first node that diverges."""
