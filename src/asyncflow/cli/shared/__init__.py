"""What the subcommands have in common."""
