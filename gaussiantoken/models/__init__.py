"""The tokenizer, its components and its storage."""
