"""What runs inside a contender's process. A task prepares a load, and returns a call that samples it."""
