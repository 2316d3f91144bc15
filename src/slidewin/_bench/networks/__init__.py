"""The suites that measure whole networks. Only `cases` and `jobs` can be imported without PyTorch."""
