"""What a call means, whatever the array kind or device: geometry, operations and argument checks."""
