"""Larger steps of imported models: trees, boxes, labels, records and pictures."""
