"""Significance tests, the data audit and comparison classifiers."""
