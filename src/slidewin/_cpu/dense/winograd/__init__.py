"""Winograd's method for frozen 3x3 convolutions."""
