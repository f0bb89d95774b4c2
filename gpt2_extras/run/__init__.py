"""One training run: its settings, its start, the loop's caller, its report and its folder."""
