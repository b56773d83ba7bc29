"""A folder for each protocol, which translates to and from `ServedModel.generate`."""
