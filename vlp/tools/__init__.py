"""What a trained model is for: embedding, searching, tagging and filtering."""
