"""Converters from other formats. Each is imported when a file of its format is first loaded."""
