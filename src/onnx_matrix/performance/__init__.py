"""Measuring the time and memory of models."""
