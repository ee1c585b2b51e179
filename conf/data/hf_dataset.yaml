# Text, chat or labelled images through the datasets library: data.path=NAME, FOLDER, FILE or GLOB
defaults:
  - override /task@_global_.task: language_model  # for images, add task=classification

_target_: trainer.data.hf.dataset.hf_dataset
path: null
name: null  # the subset
data_files: null
options: {}  # extra arguments of datasets.load_dataset, such as revision
split: train
val_split: null  # null: a split named validation, if there is one
val_path: null
test_path: null  # scored whole when the run has finished
all_files: false  # true also trains on files with names such as valid or test
val_fraction: null  # held out where there is neither; null is 0.1
split_seed: 0  # draws the held-out rows of chat and images
streaming: false
shuffle_rows: 1000  # a stream is shuffled so many rows at a time
kind: auto  # text, chat or images

# Text and chat
tokenizer: null  # null: a Hugging Face model's own, else bytes
block_size: null  # null: 64 for text, 1024 for chat
text_field: text
chat_template: null  # as in data=chat
max_left_out: 0.05  # the share of chat rows that may be too long or unanswered

# Images, as in data=image_folder
image_field: null
label_field: null
image_size: 224
train_transform: null  # null: image_folder's
val_transform: null
erase_probability: null
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
max_pixels: 80000000
