# A pretrained Whisper
_target_: speech.whisper
name: openai/whisper-tiny
