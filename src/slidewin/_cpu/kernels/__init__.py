"""One operation a file: its kernel, then the function that plans it."""
