"""TEMPO: training on short segments of long games, whose ends the same model values in words."""
