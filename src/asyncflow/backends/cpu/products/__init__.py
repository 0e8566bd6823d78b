"""Matrix products, in tiles: of floats, of narrow integers, and in pipelines such as attention."""
