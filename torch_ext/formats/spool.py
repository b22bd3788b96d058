"""Reads a spool."""

MAGIC = b"TXSPOOL\n"
