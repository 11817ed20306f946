"""The operations that users call. This is the one place that wires the other parts together."""
