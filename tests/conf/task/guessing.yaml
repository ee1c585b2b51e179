_target_: research.Guessing
draws_globally: false
