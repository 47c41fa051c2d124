"""Rounding integers."""

from hal_core.contract.errors import ArgumentError


def ceil_div(value: int, divisor: int) -> int:
    """Divide, rounding up.

    Args:
        value: Any integer.
        divisor: An integer from 1.

    Returns:
        The least integer that is not below `value / divisor`.

    Raises:
        ArgumentError: `divisor` is below 1.
    """
    return -(-value // _positive(divisor))


def pad_up(value: int, multiple: int) -> int:
    """Round up to a multiple.

    Args:
        value: Any integer.
        multiple: An integer from 1.

    Returns:
        The least multiple that is not below `value`.

    Raises:
        ArgumentError: `multiple` is below 1.
    """
    return ceil_div(value, multiple) * multiple


def pad_down(value: int, multiple: int) -> int:
    """Round down to a multiple.

    Args:
        value: Any integer.
        multiple: An integer from 1.

    Returns:
        The greatest multiple that is not above `value`.

    Raises:
        ArgumentError: `multiple` is below 1.
    """
    return value // _positive(multiple) * multiple


def _positive(divisor: int) -> int:
    if divisor <= 0:
        raise ArgumentError(f"The divisor is {divisor}, but must be at least 1.")
    return divisor
