# Cross-entropy of the text, and in evaluation the generated text
_target_: speech.Transcribe
name: ${model.name}
