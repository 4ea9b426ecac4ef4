"""Helpers that know nothing of tokens or models."""
