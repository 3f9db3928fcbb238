"""The backend in plain torch, for any device, with a paged cache."""
