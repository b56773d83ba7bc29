"""Speculative decoding: guess a stream's next tokens, and have one step check them all."""
