"""The models that a server holds: their sources, versions and queues."""
