# A table with the columns text and label, and one with text alone
_target_: classify.messages
path: messages.csv
unlabelled_path: new_messages.csv
collate: {_target_: classify.Collate, name: '${model.name}'}
