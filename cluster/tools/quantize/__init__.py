"""`baton quantize`: calibrates a checkpoint, measures its accuracy, and signs it."""
