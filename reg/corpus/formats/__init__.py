"""File formats. Each turns a file, or a frame in memory, into numbered rows."""
