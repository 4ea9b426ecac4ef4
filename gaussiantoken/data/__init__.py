"""Data set discovery, image sources, decoding, crops and resumable batch loading."""
