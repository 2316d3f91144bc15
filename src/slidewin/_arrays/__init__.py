"""The kinds of array: layouts and addresses in, a result of the same kind out."""
