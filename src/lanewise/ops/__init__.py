"""How each torch call acts on tensors with dims, a module per family."""
