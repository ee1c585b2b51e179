train: {_target_: toys.Stream, sizes: [20], by_worker: true}
val: {_target_: toys.Stream, sizes: [21], by_worker: false}
