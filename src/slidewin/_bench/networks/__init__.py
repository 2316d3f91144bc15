"""The suites that measure whole networks under our torch.compile back end.

`cases` and `tables` are light. The other modules import PyTorch, so they are imported only when a suite needs them.
"""
