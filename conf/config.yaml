# The primary config of a user who has none.
defaults: [trainer_defaults, _self_]
