"""Ops that compute on arrays, or arrange their elements."""
