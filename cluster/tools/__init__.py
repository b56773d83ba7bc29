"""The tools behind `baton plan`, `bench`, `verify` and the rest. No running cluster needs them."""
