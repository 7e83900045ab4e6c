"""Small helpers that know nothing of images, captions or models."""
