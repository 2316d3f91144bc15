"""What `explain` needs in either front end: a clock for each step, its floor, and the table."""
