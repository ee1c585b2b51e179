"""The shipped data options. The engine treats them as it treats a user's own."""
