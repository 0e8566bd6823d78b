"""The Open Inference Protocol, version 2, with the extensions that Triton's clients rely on."""
