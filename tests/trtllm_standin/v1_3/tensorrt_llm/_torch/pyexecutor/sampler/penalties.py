"""The library has this file from the release on whose sampler applies penalties."""
