"""One operation a file: its kernel, then the plan that feeds it."""
