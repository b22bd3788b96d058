"""Questions asked of the event table. Nothing here imports torch."""
