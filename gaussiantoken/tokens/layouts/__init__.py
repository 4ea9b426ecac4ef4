"""How a head arranges its tokens on the feature map."""
