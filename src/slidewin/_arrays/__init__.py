"""Each kind of array hands its layouts and addresses to a program, and gets a result of the same kind back."""
