"""Whisper learns to write spoken call signs as letters and digits. It needs the program espeak-ng. In this folder:

trainer-train --config-dir conf experiment=call_signs
"""

import io
import random
import subprocess
import wave
from typing import Any

import numpy as np
from scipy.signal import resample_poly
from torch import Tensor, nn
from torch.utils.data import Dataset
from transformers import AutoProcessor, WhisperForConditionalGeneration

RATE = 16_000  # the samples a second that Whisper takes
LETTERS = "alpha bravo charlie delta echo foxtrot golf hotel india juliet kilo lima"
DIGITS = "zero one two three four five six seven eight nine"
SIGNS = {word: word[0].upper() for word in LETTERS.split()} | {word: str(n) for n, word in enumerate(DIGITS.split())}


class CallSigns(Dataset):
    """The sound of "bravo seven kilo" has the text "B 7 K"."""

    def __init__(self, first: int, size: int) -> None:
        self.numbers = range(first, first + size)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[np.ndarray, str]:
        chance = random.Random(self.numbers[index])
        words = chance.choices(list(SIGNS), k=chance.randint(3, 6))
        voice = ["-v", "en-us", "-s", str(chance.randint(130, 170)), "-p", str(chance.randint(35, 65))]
        spoken = subprocess.run(["espeak-ng", "--stdout", *voice, " ".join(words)], capture_output=True, check=True)
        with wave.open(io.BytesIO(spoken.stdout)) as file:
            rate, sound = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return resample_poly(sound / 2**15, RATE, rate).astype(np.float32), " ".join(SIGNS[word] for word in words)


class Collate:
    def __init__(self, name: str) -> None:
        self.processor = AutoProcessor.from_pretrained(name, language="en", task="transcribe")

    def __call__(self, samples: list[tuple[np.ndarray, str]]) -> dict[str, Any]:
        sounds, texts = map(list, zip(*samples, strict=True))
        features = self.processor.feature_extractor(sounds, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = self.processor.tokenizer([f" {text}" for text in texts], padding=True, return_tensors="pt")
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]  # the model adds the start
        return {"features": features, "labels": labels, "texts": texts}  # (B, 80, 3000), (B, T)


def whisper(name: str) -> nn.Module:
    """Only the decoder is trained, which is several times faster."""
    model = WhisperForConditionalGeneration.from_pretrained(name)
    model.get_encoder().requires_grad_(False)
    return model


class Transcribe:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoProcessor.from_pretrained(name).tokenizer

    def __call__(self, model: nn.Module, batch: dict[str, Any], context: Any) -> tuple[Tensor, Tensor, dict]:
        heard = model.get_encoder()(batch["features"])
        if context.collecting:
            tokens = model.generate(encoder_outputs=heard, language="en", task="transcribe", max_length=24)
            context.collect(preds=self.tokenizer.batch_decode(tokens, skip_special_tokens=True), target=batch["texts"])
        count = (batch["labels"] != -100).sum()
        return model(encoder_outputs=heard, labels=batch["labels"]).loss * count, count, {}  # its loss is a mean
