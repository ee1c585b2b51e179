_target_: toys.Tempered
