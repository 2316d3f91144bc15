"""Batch, group and instance norm, and their gradients."""
