import pytest

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.rules.checkpoint_names import is_temporary, number_of, oldest_first
from clusterrun.rules.diagnosis.damaged_checkpoint import GivenCheckpoint, blame_checkpoint

NUMBERS = {
    "epoch=10-val_loss=0.27.ckpt": 10,
    "epoch=10-val_loss=0.27": 10,
    "val_loss=1e-05-epoch=3.ckpt": 3,
    "epoch=7-reward=-12-top5=93.ckpt": 7,
    "epoch=4-v1.ckpt": 4,
    "epoch=10-step=500.ckpt": 500,
    "weights.12-0.27.h5": 12,
    "model_8_acc0.91.pt": 8,
    "model.ckpt-1000": 1000,
    "resnet50_6.pt": 6,
    "7epoch.pth": 7,
    "run2/checkpoint-30/model.pt": 30,
    "last.pt": 0,
}


@pytest.mark.parametrize("name", NUMBERS)
def test_the_number_of_a_checkpoint(name):
    assert number_of(name) == NUMBERS[name]


ORDERS = [
    ["loss=0.9-epoch=2.ckpt", "loss=0.5-epoch=9.ckpt", "loss=0.1-epoch=10.ckpt"],
    ["epoch=1-loss=0.9-step=50.ckpt", "epoch=1-loss=0.3-step=100.ckpt"],
    ["epoch=2.ckpt", "best-epoch=3.ckpt", "last.ckpt"],
    ["epoch2_batch900.pt", "epoch3_batch100.pt"],
    ["version_9/epoch=50.ckpt", "version_10/epoch=3.ckpt"],
    ["CKPT+2026-01-31+23-59-00+00", "CKPT+2026-02-01+00-10-00+00"],
]


@pytest.mark.parametrize("names", ORDERS, ids=lambda names: names[0])
def test_the_order_of_checkpoints(names):
    assert oldest_first(reversed(names)) == names


@pytest.mark.parametrize(
    ("path", "pattern", "expected"),
    [
        ("exp/epoch-3.pt.tmp", "exp/epoch-*", True),
        ("exp/tmp-checkpoint-5", "exp/*checkpoint-*", True),
        ("/tmp/exp/epoch-3.pt.part", "/tmp/exp/*", True),
        ("/tmp/exp/epoch-3.pt", "/tmp/exp/*", False),
        ("exp/tmp-3.pt", "exp/tmp-*.pt", False),
        ("exp/attempt-3-temp=0.7.pt", "exp/*", False),
    ],
)
def test_temporary_names(path, pattern, expected):
    assert is_temporary(path, pattern) is expected


WHOLE = {"model.pt": 9, "state.json": 2}
MISSING = "FileNotFoundError: [Errno 2] No such file or directory: "
BAD_JSON = "json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)"
ERRORS = {  # the error, the files of ckpt-15, whether it is blamed
    "an empty folder": (MISSING + "'/e/ckpt-15/state.json'", {}, True),
    "a partly filled folder": (MISSING + "'/e/ckpt-15/state.json'", {"model.pt": 9}, True),
    "a framework's own words": ("ValueError: Can't find a valid checkpoint at /e/ckpt-15", {"model.pt": 9}, True),
    "an empty file, not named": (BAD_JSON, WHOLE | {"state.json": 0}, True),
    "other JSON is broken": (BAD_JSON, WHOLE, False),
    "a file that no checkpoint has": (MISSING + "'/e/ckpt-15/typo.json'", WHOLE, False),
    "missing data, beside an empty folder": (MISSING + "'data/train.csv'", {}, False),
    "a failed import, beside an empty folder": ("ImportError: cannot import name 'load'", {}, False),
    "another error, beside an empty folder": ("ZeroDivisionError: division by zero", {}, False),
    "an unknown option": ("train.py: error: unrecognized arguments: --resume /e/ckpt-15", {}, False),
    "another checkpoint's name": (MISSING + "'/e/ckpt-150/state.json'", WHOLE, False),
    "a whole checkpoint of another model": ("ValueError: /e/ckpt-15 has 6 layers, not 12", WHOLE, False),
}


@pytest.mark.parametrize("case", ERRORS)
def test_whether_an_error_is_the_checkpoints_fault(case):
    error, sizes, is_blamed = ERRORS[case]
    diagnosis = Diagnosis(Cause.ERROR, "failed", evidence=(error,), traceback=error)
    cause = blame_checkpoint(diagnosis, GivenCheckpoint("ckpt-15", sizes, older_sizes=WHOLE)).cause
    assert cause is (Cause.BAD_CHECKPOINT if is_blamed else Cause.ERROR)
