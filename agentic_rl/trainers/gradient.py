"""Clipping a gradient by its norm."""


def clipping_factor(norm: float, most: float | None) -> float:
    return most / (norm + 1e-6) if most and norm > most else 1.0
