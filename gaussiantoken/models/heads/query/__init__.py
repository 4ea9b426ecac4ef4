"""The paper's head."""
