"""The router's side of the control plane: finding workers, and reporting demand."""
