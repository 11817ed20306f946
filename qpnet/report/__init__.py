"""Pages, plots and tables drawn from plain values."""
