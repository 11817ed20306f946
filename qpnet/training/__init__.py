"""Recipes, losses, projection and the loop."""
