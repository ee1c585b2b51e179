# torchvision's RetinaNet on a small backbone
_target_: detect.retinanet
width: 48
