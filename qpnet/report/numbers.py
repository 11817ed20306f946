"""Numbers as the pages and the command line write them."""


def percent(value: float | None, digits: int = 1) -> str:
    return "–" if value is None else f"{value:.{digits}%}"


def number(value: float | None, digits: int = 3) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def probability(value: float) -> str:
    """Never a flat 100% or 0%, which no validation set could support."""
    return ">99.9%" if value > 0.999 else "<0.1%" if value < 0.001 else f"{value:.1%}"


def p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"
