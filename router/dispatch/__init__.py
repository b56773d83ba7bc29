"""The parts of the dispatcher."""
