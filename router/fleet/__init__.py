"""What a router knows of the workers, all of it learnt from their frames."""
