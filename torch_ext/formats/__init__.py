"""The files that profiles are read from and written to. Nothing here imports torch."""
