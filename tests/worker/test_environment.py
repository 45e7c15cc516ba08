from pathlib import Path
from types import SimpleNamespace

from clusterrun.worker.environment import program_environment


def test_an_enclosing_launchers_variables_go_and_the_users_own_stay():
    launch = SimpleNamespace(
        **{"nodes": ["n1"], "tasks_per_node": 1, "makes_own_ranks": False, "supervisor_pid": None},
        **{"run_key": "k", "workdir": "/w", "env": {}, "user_env": {}, "snapshot": ""},
    )
    inherited = {"TORCHELASTIC_USE_AGENT_STORE": "True", "PET_NNODES": "9", "PET_NPROC_PER_NODE": "4"}
    env = program_environment(launch, 0, inherited, channel=Path("/c"), probe=Path("/p"))
    assert inherited.keys() & env.keys() == {"PET_NPROC_PER_NODE"}
