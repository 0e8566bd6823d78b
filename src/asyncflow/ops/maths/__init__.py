"""Linear algebra, transforms, special functions and random bits."""
