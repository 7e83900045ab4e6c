"""Image and text encoders, the heads on them, and the model folder."""
