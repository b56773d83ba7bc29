"""The TensorRT-LLM engine: an adapter over the library's `LLM` API."""
