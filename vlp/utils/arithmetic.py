"""Integer arithmetic that Python lacks."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up, exactly at any size."""
    return -(-dividend // divisor)
