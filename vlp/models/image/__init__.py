"""The image encoder, its towers, and ways to read or change a tower."""
