"""Requests and replies on the wire, whatever the protocol."""
