"""OpenAI's chat, completion and model routes, and vLLM's tokeniser routes beside them."""
