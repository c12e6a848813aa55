"""One run per sampling call, and the ways in which methods join it."""
