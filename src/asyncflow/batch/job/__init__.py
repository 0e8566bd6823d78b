"""A job: its plan, how its rows are scored, and how it resumes."""
