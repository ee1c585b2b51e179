_target_: research.Matching
beta: 1.0
room: null
