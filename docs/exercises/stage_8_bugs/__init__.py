"""Stage 8: find the bug. Do not read wrong.py or slow.py first: they hold the answers."""
