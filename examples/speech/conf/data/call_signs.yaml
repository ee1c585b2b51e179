# Call signs, spoken by espeak-ng
train: {_target_: speech.CallSigns, first: 1000, size: 2000}
val: {_target_: speech.CallSigns, first: 0, size: 32}
collate: {_target_: speech.Collate, name: '${model.name}'}
