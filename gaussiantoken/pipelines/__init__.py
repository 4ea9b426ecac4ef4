"""File-to-file jobs: images and data sets to tokens, tokens to images, and checkpoint conversion."""
