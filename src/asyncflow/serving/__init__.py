"""Serves models to TF Serving and Triton clients: `asyncflow serve`, or the ASGI `App`."""

from asyncflow.errors import needs_extra

with needs_extra("serve", "Serving"):
    from asyncflow.serving.app import App

__all__ = ["App"]
