"""What `hydra/sweeper=compare` does: it plans a comparison, tunes each candidate, and confirms on fresh seeds."""
