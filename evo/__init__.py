"""Evolved IF-THEN rules."""
