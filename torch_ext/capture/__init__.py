"""Starting and stopping a capture. Importing this package imports no torch."""
