"""Single images with Pillow: decoding to 8-bit RGB, and crops."""
