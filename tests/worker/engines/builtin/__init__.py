"""Tests of the builtin engine."""
