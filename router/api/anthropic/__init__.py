"""Anthropic's Messages API: each request is served as a chat request."""
