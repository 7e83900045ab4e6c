"""The heads that a trained model keeps beside its image encoder."""
