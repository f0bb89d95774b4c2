"""From the user's files to token ids: the tokenizer, the corpus, examples, and what is held out."""
