"""VQGAN's encoder, decoder, discriminator and losses. This package does not depend on gaussiantoken."""
