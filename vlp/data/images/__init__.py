"""Image decoding, colour augmentation and patch masks."""
