"""Samples whose targets must follow the image through its crop, or that need another sample."""
