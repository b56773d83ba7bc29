"""The parts of the reply parser, and the proof that chooses the formats that it looks for."""
