"""α-stable laws and their index."""
