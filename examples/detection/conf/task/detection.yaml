# The detector's own losses
_target_: detect.detection
