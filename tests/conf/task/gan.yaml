_target_: research.Gan
record: null
