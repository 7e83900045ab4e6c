"""The base classes and parts that several objectives share."""
