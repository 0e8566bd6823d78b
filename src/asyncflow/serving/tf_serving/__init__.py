"""TF Serving: its REST and gRPC calls, config files and warm-up records."""
