"""What the commands do, apart from their flags and printing."""
