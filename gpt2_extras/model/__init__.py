"""Hugging Face GPT-2 folders: their config, weights and vocabulary, and downloading them."""
