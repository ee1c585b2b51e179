"""From a command line or a call to jobs, and from jobs to processes."""
