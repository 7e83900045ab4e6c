"""The one cache of frozen encoders' features, which training and evaluation share."""
