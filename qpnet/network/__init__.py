"""Backbones, the patch distance and the prototype model."""
