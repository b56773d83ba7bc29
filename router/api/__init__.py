"""The HTTP routes, and OpenAI's request and reply formats."""
