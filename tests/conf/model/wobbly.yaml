_target_: research.Wobbly
