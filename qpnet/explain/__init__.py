"""Evidence for a verdict, the regions that show it, and how faithful they are."""
