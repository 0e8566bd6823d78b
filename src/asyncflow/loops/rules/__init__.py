"""How each family of ops is lowered, on any target."""
