"""A converter for each TensorFlow op, by family. Every module here is found automatically."""
