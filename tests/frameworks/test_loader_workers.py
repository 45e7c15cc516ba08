import signal
import subprocess

from torch.utils.data import DataLoader

from clusterrun.probe.frameworks import loader_workers
from clusterrun.probe.frameworks.patches import Patches


class Decoding:
    def __len__(self):
        return 1

    def __getitem__(self, _):
        with subprocess.Popen(["sleep", "20"]) as decoder:
            decoder.terminate()
        return decoder.returncode, signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_a_worker_that_outlives_sigterm_can_still_end_its_own_children():
    with Patches() as patches:
        loader_workers.obey_only_their_parent(patches)
        assert list(DataLoader(Decoding(), None, num_workers=1)) == [[-signal.SIGTERM, True]]
