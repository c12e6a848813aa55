"""Training data and training for the built-in extractor."""
