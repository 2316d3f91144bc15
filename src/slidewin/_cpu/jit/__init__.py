"""The vector vocabulary, the target, compiling, the disk cache and threads."""
