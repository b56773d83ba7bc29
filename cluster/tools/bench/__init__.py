"""`baton bench`: a workload against any server that speaks the OpenAI API."""
