"""The CPU back end. `lowering` turns an operation into a program, and `jit.executable` runs it."""
