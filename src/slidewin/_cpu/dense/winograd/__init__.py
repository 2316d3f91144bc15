"""Winograd's method for the 3x3 convolutions of a network, and for their gradients."""
