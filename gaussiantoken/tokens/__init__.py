"""Tokens as values, independent of any model."""
