"""Depthwise convolution and its gradients, on the tile engine."""
