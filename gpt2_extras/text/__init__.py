"""From the user's files to token ids: the tokenizer, the corpus, and what is held out."""
