_target_: toys.Scripted
at: 0
action: SIGTERM
on_rank: 0
once: null
record: null
