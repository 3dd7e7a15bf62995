"""What stands in for parts of a model's own code, for the length of one of our passes."""
