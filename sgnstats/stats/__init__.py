"""Arrays in, frozen results out. Nothing here imports torch."""
