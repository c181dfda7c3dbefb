"""Resolve a backend's name, and provide the environment and device that it needs."""
