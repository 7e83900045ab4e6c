"""Text encoders, language models and vocabularies."""
