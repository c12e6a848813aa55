"""Text encoders, where they put each word, and the bindings inside a conditioning."""
