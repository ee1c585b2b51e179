_target_: deep.Cramped
room: 3
since: 0
on_rank: 0
backward: false
