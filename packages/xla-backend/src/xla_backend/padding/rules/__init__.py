"""How each operator treats padding."""
