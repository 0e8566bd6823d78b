"""TensorFlow SavedModels and GraphDefs, read without TensorFlow."""
