"""The demo, the proving ground and training. Not part of the installed pack."""
