"""Element types, by the names that NumPy and PyTorch share."""

ITEMSIZE = {
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "bool": 1,
    "int8": 1, "int16": 2, "int32": 4, "int64": 8, "uint8": 1, "uint16": 2, "uint32": 4, "uint64": 8,
}  # fmt: skip
FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(name for name in ITEMSIZE if "int" in name)
