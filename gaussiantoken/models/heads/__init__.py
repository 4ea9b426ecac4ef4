"""Heads turn the encoder's map into K feature vectors with their geometry, and tokens into the decoder's map."""
