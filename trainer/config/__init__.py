"""From typed overrides to a checked config and a plan."""
