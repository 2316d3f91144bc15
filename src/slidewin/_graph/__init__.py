"""A whole network as one program: its steps, the passes that fuse them and place their results, and their lowering."""
