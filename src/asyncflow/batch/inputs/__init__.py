"""From what the user names to one data set: its files, and the columns of them all."""
