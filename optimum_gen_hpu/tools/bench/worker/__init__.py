"""What runs inside a contender's process. A trial prepares a load, and returns a call that measures it."""
