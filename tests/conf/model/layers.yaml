_target_: deep.layers
