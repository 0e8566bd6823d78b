"""What the importers of every format share."""
