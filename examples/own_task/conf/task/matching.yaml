# Pick the other view among eight candidates
_target_: matching.Matching
width: 32
