"""One training run: its settings, material and start, the loop's caller, its scores and folder."""
