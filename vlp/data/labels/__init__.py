"""Class names, segmentation maps and their legends."""
