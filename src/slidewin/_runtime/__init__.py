"""Loading machine code and running it on threads, and the description of the machine that it is for."""
