"""What several evaluation protocols have in common."""
