"""Executing models in a backend's worker process, which may crash, hang or give wrong outputs."""
