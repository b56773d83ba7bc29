"""OpenAI's Responses API, without stored state: each request is served as a chat request."""
