"""The machine: atomic files, the console, chips, pods, signals and the debugger."""
