# Any timm classifier by name (needs the timm extra)
_target_: trainer.models.vision_timm.timm_model
name: resnet18.a1_in1k
pretrained: false
num_classes: null  # these three follow from the data
in_channels: null
image_size: null
# Further keys, such as +model.drop_path_rate=0.1, go to timm.create_model.
