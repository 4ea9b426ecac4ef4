"""File formats that need a tokenizer to read or write."""
