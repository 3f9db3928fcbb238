"""Scripts that run inside the sandbox, where Etude cannot be imported. Each is copied there by name."""
