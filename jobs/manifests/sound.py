"""An utterance's audio. Only its own stretch of a file is read."""

from __future__ import annotations

import contextlib
import io
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import soundfile

from .utterance import Utterance

if TYPE_CHECKING:
    import torch

_OVERSHOOT_SECONDS = 0.5  # as in Kaldi's extract-segments


def read_sound(utterance: Utterance, sample_rate: int, offset: float = 0, seconds: float | None = None) -> torch.Tensor:
    """One channel at `sample_rate`: all of the utterance, or at most `seconds` from `offset` seconds into it."""
    # Imported here, so that checking a manifest does not wait for them.
    import torch
    import torchaudio

    with _opened(utterance) as sound:
        rate = round(sound.samplerate * utterance.speed)
        start, stop = _span(utterance, sound)
        start = min(start + round(offset * rate), stop)
        sound.seek(start)
        count = stop - start if seconds is None else min(stop - start, round(seconds * rate))
        frames = torch.from_numpy(sound.read(count, dtype="float32", always_2d=True))
    if utterance.channels is not None:
        if max(utterance.channels) >= frames.shape[1]:
            raise utterance.place.error(
                f"channel {max(utterance.channels)} is wanted, but {utterance.audio} has only {frames.shape[1]}."
            )
        frames = frames[:, list(utterance.channels)]
    waveform = frames[:, 0] if frames.shape[1] == 1 else frames.mean(dim=1)
    if rate != sample_rate and len(waveform):
        waveform = torchaudio.functional.resample(waveform, rate, sample_rate)
    return waveform


def measure_seconds(utterance: Utterance) -> float:
    """The utterance's duration, from its audio's header."""
    with _opened(utterance) as sound:
        start, stop = _span(utterance, sound)
        return float((stop - start) / (sound.samplerate * utterance.speed))


def _span(utterance: Utterance, sound: soundfile.SoundFile) -> tuple[int, int]:
    """The frames of the file at which the utterance starts and stops."""
    rate = sound.samplerate * utterance.speed
    start, stop = utterance.frames or (round(utterance.start * rate), sound.frames)
    if not utterance.to_the_end and utterance.duration is not None:
        stop = start + round(utterance.duration * rate)
    if start >= sound.frames or stop > sound.frames + _OVERSHOOT_SECONDS * rate:
        raise utterance.place.error(
            f"{utterance.id!r} runs from {start / rate:g} to {stop / rate:g} s, "
            f"but {utterance.audio} is {sound.frames / rate:g} s long."
        )
    return start, min(stop, sound.frames)


@contextlib.contextmanager
def _opened(utterance: Utterance) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(_output_of(utterance) if utterance.is_command else utterance.audio) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        if utterance.is_command or Path(utterance.audio).exists():
            raise utterance.place.error(f"no sound can be read from {utterance.audio}: {error.error_string}") from None
        raise utterance.place.error(
            f"{utterance.audio} does not exist. Relative paths start from vars.audio_root, if you set it."
        ) from None


def _output_of(utterance: Utterance) -> io.BytesIO:
    argv = ["bash", "-o", "pipefail", "-c", utterance.audio]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip()[-300:]
        raise utterance.place.error(f"`{utterance.audio}` ended with status {done.returncode}: {complaint}")
    return io.BytesIO(done.stdout)
