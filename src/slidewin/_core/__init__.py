"""What every operation, kind of array and device shares: geometry, programs, their cache, and reused memory."""
