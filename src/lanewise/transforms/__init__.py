"""vmap and the grad family."""
