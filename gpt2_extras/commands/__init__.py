"""The commands and their flags. Each command has a file of its own."""
