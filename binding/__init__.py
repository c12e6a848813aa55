"""Everything behind the nodes."""
