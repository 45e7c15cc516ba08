import gzip
import json
import subprocess
import sys
import tracemalloc

import pytest
import torch

from clusterrun.jobs.manifests import ManifestError, read_manifests, read_sound
from clusterrun.training.data.batching import Batching
from clusterrun.training.data.order import DataOrder, Position
from tests.speech.samples import RATE, ROWS, cut, write, write_all_kinds, write_ramp

KINDS = ["voice.tsv", "brain.csv", "brain.json", "brain_on_one_line.json", "cuts.json", "cuts.jsonl", "cuts.jsonl.gz"]
EXPECTED = [(seconds, speaker, text) for _, seconds, speaker, text in ROWS]


@pytest.fixture
def folder(tmp_path):
    write_all_kinds(tmp_path)
    return tmp_path


def contents(corpus):
    assert [len(read_sound(each, RATE)) / RATE for each in corpus] == corpus.durations().tolist()
    return [(seconds, each.speaker, each.text) for each, seconds in zip(corpus, corpus.durations(), strict=True)]


def span(utterance, **part):
    """Which seconds of a ramp were read, and how many seconds they last."""
    waveform = read_sound(utterance, RATE, **part)
    early, late = (float(waveform[at]) * 10 for at in (len(waveform) // 4, 3 * len(waveform) // 4))
    return pytest.approx((early - (late - early) / 2, late + (late - early) / 2, len(waveform) / RATE), abs=0.01)


@pytest.mark.parametrize("name", [*KINDS, "data/train", "data/train/wav.scp"])
def test_every_kind_gives_the_same_utterances(folder, name):
    assert contents(read_manifests(folder / name)) == EXPECTED


SAVED_AGAIN = {
    "on Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "as UTF-16": lambda text: text.encode("utf-16"),
    "as big-endian UTF-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "with no-break spaces": lambda text: text.replace("She said", "She\xa0 said").encode(),
    "with blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "gzipped under its old name": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("how", SAVED_AGAIN)
@pytest.mark.parametrize("name", ["voice.tsv", "brain.csv", "brain.json", "cuts.jsonl"])
def test_a_manifest_that_was_saved_again_reads_the_same(folder, name, how):
    write(folder / name, SAVED_AGAIN[how]((folder / name).read_text()))
    assert contents(read_manifests(folder / name)) == EXPECTED


def test_a_spreadsheets_csv(folder):
    path = write(folder / "m.csv", "Training set;;\nId; Duration ;WAV;Spk Id\none;0,5;clips/one.wav;Ann\n;;;\n")
    assert [(each.speaker, each.duration, each.place.line) for each in read_manifests(path)] == [("Ann", 0.5, 3)]


def test_common_voice_has_open_quotes_and_a_file_of_durations(tmp_path):
    write(tmp_path / "clip_durations.tsv", "clip\tduration[ms]\na.mp3\t1500\nb.mp3\t250\n")
    corpus = read_manifests(write(tmp_path / "train.tsv", 'path\tsentence\na.mp3\t"Open\nb.mp3\t"A ""word"""\n'))
    assert [each.text for each in corpus] == ['"Open', 'A "word"']
    assert corpus.durations().tolist() == [1.5, 0.25]
    assert corpus[0].audio == str(tmp_path / "clips" / "a.mp3")


def lines(*cuts):
    return "".join(json.dumps(each) + "\n" for each in cuts)


def transformed(name, **settings):
    return cut("long", 1, start=1, recording=cut("long")["recording"] | {"transforms": [{"name": name, **settings}]})


STRETCHES = {  # the files, and the start, end and length of what is heard
    "SpeechBrain columns": ({"m.csv": "ID,duration,wav,start,stop\na,4,clips/long.wav,16000,24000"}, (1, 1.5, 0.5)),
    "SpeechBrain options": ({"m.csv": "ID,wav,wav_opts\na,clips/long.wav,start:16000 stop:24000"}, (1, 1.5, 0.5)),
    "SpeechBrain object": (
        {"m.json": '{"a": {"wav": {"file": "clips/long.wav", "start": 16000, "stop": 24000}}}'},
        (1, 1.5, 0.5),
    ),
    "a rounded duration cuts nothing": ({"m.csv": "ID,duration,wav\na,3.9,clips/long.wav"}, (0, 4, 4)),
    "a cut": ({"m.jsonl": lines(cut("long", 0.5, start=1))}, (1, 1.5, 0.5)),
    "a cut at another speed": ({"m.jsonl": lines(transformed("Speed", kwargs={"factor": 1.1}))}, (1.1, 2.2, 1)),
    "a resampled cut": ({"m.jsonl": lines(transformed("Resample"))}, (1, 2, 1)),
    "a segment": ({"wav.scp": "r clips/long.wav", "segments": "a r 1 1.5"}, (1, 1.5, 0.5)),
    "a segment to the end": ({"wav.scp": "r clips/long.wav", "segments": "a r 3 -1"}, (3, 4, 1)),
    "a segment a little too long": ({"wav.scp": "r clips/long.wav", "segments": "a r 3 4.1"}, (3, 4, 1)),
}


def read_files(folder, files, **options):
    first, *_ = [write(folder / name, text) for name, text in files.items()]
    return read_manifests(first, **options)


@pytest.mark.parametrize("case", STRETCHES)
def test_only_the_named_stretch_is_heard(tmp_path, case):
    files, expected = STRETCHES[case]
    write_ramp(tmp_path / "clips" / "long.wav", 4, rate=16000)
    assert span(read_files(tmp_path, files)[0]) == expected


def test_a_part_of_a_stretch_stays_inside_it(tmp_path):
    write_ramp(tmp_path / "clips" / "long.wav", 4)
    (utterance,) = read_files(tmp_path, {"m.jsonl": lines(cut("long", 2, start=1))})
    assert span(utterance, offset=0.5, seconds=1) == (1.5, 2.5, 1)
    assert span(utterance, offset=1.5, seconds=1) == (2.5, 3, 0.5)


def test_a_cuts_channels_are_picked_and_averaged(tmp_path):
    source = {"type": "file", "channels": [4, 5], "source": str(write_ramp(tmp_path / "two.wav", 0.5, channels=2))}
    cuts = [cut(source=source, channel=channel) for channel in (4, 5)]
    cuts.append(cut(source=source, channel=[4, 5], type="MultiCut"))
    corpus = read_files(tmp_path, {"m.jsonl": lines(*cuts)})
    assert [int(read_sound(each, RATE).sum().sign()) for each in corpus] == [1, -1, 0]


def test_a_cuts_transcript_is_its_supervisions_in_order_unless_one_sticks_out(tmp_path):
    said = [{"start": 1, "duration": 1, "text": "there"}, {"start": 0, "duration": 1, "text": "hello"}]
    corpus = read_files(tmp_path, {"m.jsonl": lines(*(cut(duration=end, supervisions=said) for end in (2, 1.5)))})
    assert [each.text for each in corpus] == ["hello there", None]


URL = {"type": "url", "channels": [0], "source": "s3://bucket/a.wav"}
MISTAKES = {  # the files, the place, and the cause
    "a short row": ({"m.csv": "ID,wav,wrd\na,a.wav,x\nb,b.wav\n"}, "m.csv, line 3", "has 2 field(s)"),
    "a bare comma": ({"m.csv": "ID,wav,wrd\na,a.wav,x, y\n"}, "m.csv, line 2", "has 4 field(s)"),
    "a tab in a sentence": ({"m.tsv": "path\tsentence\tage\na.mp3\tx\ty\t\n"}, "m.tsv, line 2", "has 4 field(s)"),
    "an open quote": ({"m.csv": 'ID,wav,wrd\na,a.wav,"x\nb,b.wav,y\n'}, "m.csv, line 2", "quotation marks"),
    "after a row of two lines": ({"m.csv": 'ID,wav,wrd\na,a.wav,"x\ny"\nb,,y\n'}, "m.csv, line 4", "must be a path"),
    "no number": ({"m.csv": "ID,wav,duration\na,a.wav,nan\n"}, "m.csv, line 2", "duration is 'nan'"),
    "an ambiguous number": ({"m.csv": "ID;wav;duration\na;a.wav;1,250\n"}, "m.csv, line 2", "duration is '1,250'"),
    "seconds for samples": ({"m.csv": "ID,wav,start,stop\na,a.wav,0.5,2.5\n"}, "m.csv, line 2", "count samples"),
    "an ID twice": ({"m.csv": "ID,wav\na,a.wav\na,b.wav\n"}, "m.csv, line 3", "on line 2 too"),
    "a column twice": ({"m.csv": "ID,wav,wav\na,a.wav,b.wav\n"}, "m.csv, line 1", "two columns named 'wav'"),
    "no header": ({"m.csv": "a,a.wav\n"}, "m.csv, line 1", "no header"),
    "Latin-1": ({"m.csv": "ID,wav,wrd\na,a.wav,x\nb,b.wav,é\n".encode("latin-1")}, "m.csv, line 3", "not UTF-8"),
    "half a gzip": ({"m.jsonl": gzip.compress(lines(cut()).encode())[:-9]}, "m.jsonl, line ", "cut short"),
    "broken JSON": ({"m.json": '{\n"a": {"wav": "a.wav"},\n"b": {\n"wav": b}}'}, "m.json, line 4", "not JSON"),
    "half a JSON": ({"m.json": '{\n"a": {"wav": "a.wav"},\n"b": {"wav":'}, "m.json, line 3", "not JSON"),
    "an entry without audio": (
        {"m.json": '{\n"a": {"wav": "a.wav"},\n"b": {}}'},
        "m.json, entry 2",
        "'b' has no audio",
    ),
    "an entry twice": ({"m.json": '{"a": {"wav": "a.wav"}, "a": {"wav": "b.wav"}}'}, "m.json, entry 2", "entry 1 too"),
    "a bad cut in an array": ({"m.json": json.dumps([cut(), cut(channel=3)])}, "m.json, entry 2", "channel(s), 3"),
    "JSON that lists nothing": ({"m.json": "7"}, "m.json, line 1", "neither a JSON object nor an array"),
    "two objects": ({"m.json": '{\n"a": {"wav": "a.wav"}}\n{}'}, "m.json, line 3", "*.jsonl"),
    "a broken line": ({"m.jsonl.gz": lines(cut()) + "{oops\n"}, "m.jsonl.gz, line 2", "not JSON"),
    "a mixed cut": ({"m.jsonl": lines(cut(), cut(type="MixedCut"))}, "m.jsonl, line 2", "is a MixedCut"),
    "features alone": ({"m.jsonl": lines(cut(recording=None))}, "m.jsonl, line 1", "has no recording"),
    "no cuts": ({"m.jsonl": lines(cut()["recording"])}, "m.jsonl, line 1", "lhotse cut simple"),
    "a missing field": ({"m.jsonl": lines(cut(recording={"id": "r"}))}, "m.jsonl, line 1", "field 'sources'"),
    "a wrong type": ({"m.jsonl": lines(cut(supervisions=[7]))}, "m.jsonl, line 1", "wrong type"),
    "a URL": ({"m.jsonl": lines(cut(source=URL))}, "m.jsonl, line 1", "type 'url'"),
    "a transform": ({"m.jsonl": lines(transformed("Tempo"))}, "m.jsonl, line 1", "transform Tempo"),
    "an absent channel": ({"m.jsonl": lines(cut(channel=3))}, "m.jsonl, line 1", "channel(s), 3"),
    "text without audio": ({"wav.scp": "a a.wav", "text": "a x\nb y"}, "text, line 2", "'b' is not in "),
    "a key twice": ({"wav.scp": "a a.wav\na b.wav"}, "wav.scp, line 2", "on line 1 too"),
    "an unknown recording": ({"wav.scp": "r a.wav", "segments": "a q 0 1"}, "segments, line 1", "recording 'q'"),
    "a backward segment": ({"wav.scp": "r a.wav", "segments": "a r 2 1"}, "segments, line 1", "ends at 1 s"),
    "an archive": ({"wav.scp": "r wav.ark:17"}, "wav.scp, line 1", "inside an archive"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, case):
    files, place, cause = MISTAKES[case]
    with pytest.raises(ManifestError) as error:
        read_files(tmp_path, files)
    assert str(error.value).startswith(f"{tmp_path}/{place}") and cause in str(error.value)


def test_bad_audio_in_a_json_names_its_entry(tmp_path):
    corpus = read_files(tmp_path, {"m.json": json.dumps({name: {"wav": "gone.wav"} for name in "ab"}, indent=1)})
    with pytest.raises(ManifestError, match=r"m.json, entry 2: .*gone.wav does not exist"):
        read_sound(corpus[1], RATE)


@pytest.mark.parametrize(("name", "cause"), [("none*.csv", "no manifest"), ("clips", "no wav.scp"), ("e", "lists no")])
def test_what_is_no_manifest(folder, name, cause):
    write(folder / "e", "ID,wav\n")
    with pytest.raises(ManifestError, match=cause):
        read_manifests(folder / name)


def test_bad_audio_is_met_only_when_it_is_read_and_names_its_row(folder):
    write(folder / "junk.wav", "junk")
    files = {"wav.scp": "a clips/one.wav\nb gone.wav\nc junk.wav", "segments": "u a 0 9\nv b 0 1\nw c 0 1"}
    causes = ["line 1: .* is 0.5 s long", "line 2: .*gone.wav does not exist", "line 3: no sound can be read"]
    for utterance, cause in zip(read_files(folder, files), causes, strict=True):
        with pytest.raises(ManifestError, match=f"segments, {cause}"):
            read_sound(utterance, RATE)


@pytest.mark.parametrize("kind", ["kaldi", "lhotse"])
def test_a_command_runs_only_when_allowed_and_only_when_its_audio_is_wanted(folder, kind):
    command = "touch ran && cat clips/one.wav"
    source = {"type": "command", "channels": [0], "source": command}
    files = {"wav.scp": f"a {command} |"} if kind == "kaldi" else {"m.jsonl": lines(cut(source=source))}
    with pytest.raises(ManifestError, match=r"line 1: .*allow_commands"):
        read_files(folder, files, audio_root=folder)
    (utterance,) = read_files(folder, files, audio_root=folder, allow_commands=True)
    assert not (folder / "ran").exists()
    assert span(utterance) == (0, 0.5, 0.5)
    assert (folder / "ran").exists()


def test_a_command_that_fails_is_quoted(tmp_path):
    (utterance,) = read_files(tmp_path, {"wav.scp": "a cat gone.wav | cat |"}, allow_commands=True)
    with pytest.raises(ManifestError, match=r"wav.scp, line 1: .* status 1: cat: gone.wav"):
        read_sound(utterance, RATE)


def test_audio_that_is_kept_elsewhere(folder, tmp_path_factory):
    for name in "voice.tsv", "brain.json":
        moved = write(tmp_path_factory.mktemp("elsewhere") / name, (folder / name).read_bytes())
        assert contents(read_manifests(moved, audio_root=folder)) == EXPECTED


def test_kinds_mix_and_patterns_expand(folder):
    corpus = read_manifests(f"{folder}/voice.tsv, {folder}/cuts.*,{folder}/data/train")
    assert contents(corpus) == EXPECTED * 5


def test_every_batch_draws_on_all_manifests(tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}.csv", "ID,wav,spk_id\n" + "".join(f"{row},/a.wav,{name}\n" for row in range(640)))
    corpus = read_manifests(tmp_path / "*.csv")
    batches = [step.micro_batches[0] for step in DataOrder(len(corpus)).steps(Batching(64), 0, Position())]
    assert all({corpus[index].speaker for index in batch} == set("abc") for batch in batches)
    assert torch.tensor(batches).flatten().sort().values.tolist() == list(range(1920))


def test_a_row_takes_little_more_memory_than_its_text(tmp_path):
    rows = 10_000
    path = write(tmp_path / "m.csv", "ID,wav,wrd\n" + "".join(f"{n},/clips/{n}.wav,{'x' * 80}\n" for n in range(rows)))
    tracemalloc.start()
    try:
        corpus = read_manifests(path)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert corpus[-1].id == "9999"
    assert held < path.stat().st_size + 100 * rows


def test_checking_from_the_command_line(folder):
    def check(*arguments):
        argv = [sys.executable, "-m", "clusterrun.jobs.manifests", "voice.tsv", "brain.csv", *arguments]
        return subprocess.run(argv, cwd=folder, capture_output=True, text=True)

    (folder / "clips" / "two.wav").unlink()
    assert check().stdout.startswith("4 utterance(s), 4 with a transcript, 2 speaker(s)")
    failed = check("--open-audio")
    assert failed.returncode == 2 and failed.stderr.startswith(f"{folder}/voice.tsv, line 3: ")
