"""Stage 9: grad and jit."""
