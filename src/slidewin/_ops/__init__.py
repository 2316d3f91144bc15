"""The operations, one to a file: its checks, its gradient's recipe, and its form in PyTorch's standard operators.

PyTorch is optional, so what needs it imports it inside the function.
"""
