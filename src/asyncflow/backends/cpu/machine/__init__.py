"""The register machine that runs a whole cluster in one call, with its threads and its memory."""
