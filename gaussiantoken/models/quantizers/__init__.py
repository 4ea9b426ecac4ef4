"""Quantizers map feature vectors to code indices."""
