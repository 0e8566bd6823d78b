"""The loop IR, which every back end renders."""
