"""Image classifiers whose reasons a clinician can check."""
