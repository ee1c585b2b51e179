train: {_target_: toys.Points, size: 40, regression: false, as_dict: false, nan_at: null}
val: {_target_: toys.Points, size: 21, seed: 1, regression: "${data.train.regression}", as_dict: "${data.train.as_dict}"}
