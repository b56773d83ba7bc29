"""The decode role: fetches a prompt's KV and generates the reply."""
