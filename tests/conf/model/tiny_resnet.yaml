_target_: research.resnet
