"""The utterances of any number of manifests under one index, which is what lets a sampler shuffle them globally."""

from __future__ import annotations

import marshal
import math
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from .sound import measure_seconds
from .utterance import Place, Utterance

_MEASURING_THREADS = 8  # on shared storage, opening a file is mostly waiting


class Corpus:
    """A list of utterances that takes little memory.

    The rows are packed into one buffer. As objects they would be larger, and each loader process would copy them.
    """

    def __init__(self, utterances: Iterable[Utterance]) -> None:
        self._rows = bytearray()
        self._edges = array("q", [0])  # row n lies between edges n and n + 1
        self._seconds = array("d")  # NaN where the manifest gives no duration
        file_numbers: dict[tuple[type[Place], str], int] = {}  # a row holds its file's number in place of the name
        for utterance in utterances:
            place = utterance.place
            file_number = file_numbers.setdefault((type(place), place.file), len(file_numbers))
            self._rows += marshal.dumps((file_number, place.line, utterance[1:]))
            self._edges.append(len(self._rows))
            self._seconds.append(math.nan if utterance.duration is None else utterance.duration)
        self._files = list(file_numbers)

    def __len__(self) -> int:
        return len(self._seconds)

    def __getitem__(self, index: int) -> Utterance:
        index = range(len(self))[index]  # as for a list: a negative index counts from the end
        file_number, line, fields = marshal.loads(self._rows[self._edges[index] : self._edges[index + 1]])
        kind_of_place, file = self._files[file_number]
        return Utterance(kind_of_place(file, line), *fields)

    def __iter__(self) -> Iterator[Utterance]:
        return map(self.__getitem__, range(len(self)))

    def durations(self) -> NDArray[np.float64]:
        """In seconds. Where a manifest gives none, the first call reads the audio's header."""
        seconds = np.frombuffer(self._seconds, dtype=np.float64)

        def measure(indices: NDArray[np.intp]) -> None:
            for index in indices:
                seconds[index] = measure_seconds(self[index])

        with ThreadPoolExecutor(_MEASURING_THREADS) as pool:
            list(pool.map(measure, np.array_split(np.flatnonzero(np.isnan(seconds)), 64 * _MEASURING_THREADS)))
        return seconds.copy()
