"""Pools and depthwise convolutions: windows that read each channel by itself."""
