"""Checks manifests before a job waits in the queue for them, and prints what they hold."""

from __future__ import annotations

import argparse
import json
import sys

from .reading import read_manifests
from .sound import measure_seconds
from .utterance import ManifestError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m clusterrun.jobs.manifests", description=__doc__)
    parser.add_argument("manifests", nargs="+")
    parser.add_argument("--audio-root", help="where relative audio paths start")
    parser.add_argument("--allow-commands", action="store_true", help="accept audio that comes from a shell command")
    parser.add_argument("--open-audio", action="store_true", help="also open every utterance's audio")
    parser.add_argument("--list", action="store_true", help="print each utterance as a line of JSON")
    options = parser.parse_args()
    speakers = set()
    transcripts = 0
    seconds = 0.0
    untimed = 0
    try:
        corpus = read_manifests(options.manifests, audio_root=options.audio_root, allow_commands=options.allow_commands)
        for utterance in corpus:
            duration = measure_seconds(utterance) if options.open_audio else utterance.duration
            speakers.add(utterance.speaker)
            if utterance.text is not None:
                transcripts += 1
            if duration is None:
                untimed += 1
            else:
                seconds += duration
            if options.list:
                fields = utterance._replace(duration=duration)._asdict()
                del fields["place"]
                line = json.dumps(fields, ensure_ascii=False)
                sys.stdout.buffer.write(f"{line}\n".encode())  # UTF-8, whatever the locale
    except ManifestError as error:
        parser.exit(2, f"{error}\n")
    if not options.list:
        print(
            f"{len(corpus)} utterance(s), {transcripts} with a transcript, {len(speakers - {None})} speaker(s), "
            f"{seconds / 3600:.3f} hours" + (f" and {untimed} of unknown length" if untimed else "")
        )


if __name__ == "__main__":
    main()
