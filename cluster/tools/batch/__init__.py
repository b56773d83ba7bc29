"""`baton batch`: runs a file in OpenAI's batch format against a cluster."""
