"""Replies that the test cluster can't be made to give: mixed nodes, sockets, MIG, restricted partitions."""

import pytest

from clusterrun.admin.comparison import compare
from clusterrun.admin.discover import draft_cluster_file
from clusterrun.spec.cluster_files import load_cluster
from clusterrun.spec.live_partitions import parse_partitions

SCONTROL = """\
PartitionName=mixed AllowAccounts=asr,tts Default=YES MaxNodes=4 MaxTime=3-00:00:00 MinNodes=2 MaxCPUsPerNode=56 \
State=UP TotalNodes=10 MaxMemPerNode=UNLIMITED TRES=cpu=640,node=10
PartitionName=null DenyAccounts=tts Default=NO MaxNodes=UNLIMITED MaxTime=UNLIMITED MinNodes=0 State=DOWN TotalNodes=2
PartitionName=old Default=NO MaxTime=00:10:00 State=INACTIVE TotalNodes=1
PartitionName=empty Default=NO MaxTime=00:10:00 State=UP TotalNodes=0
"""
SINFO = """\
mixed|64|512000|gpu:a100:2(S:0,2),gpu:1g.10gb:7(S:1),nvme:3600|ib,a100-80g
mixed|32+|190000+|gpu:v100:no_consume:4|(null)
null|8|1|(null)|(null)
old|8|1000|gpu:2|(null)
empty|0|0|(null)|(null)
"""
LIVE = parse_partitions(SCONTROL, SINFO)


def test_the_draft_holds_what_slurm_would_take_and_agrees_with_it(cluster_file):
    cluster_file.write_text(draft_cluster_file(LIVE))
    cluster = load_cluster()

    assert (cluster.default_partition, list(cluster.partitions)) == ("mixed", ["mixed", "null"])
    mixed, plain = cluster.partitions.values()
    assert mixed.limits.model_dump(exclude_none=True) == {
        **{"time": "3-00:00:00", "nodes": 4, "min_nodes": 2},
        **{"gpus_per_node": 9, "cpus_per_node": 56, "memory": "500G"},
    }
    assert list(mixed.gpu_types) == ["1g.10gb", "a100", "v100"]
    assert plain.limits.model_dump(exclude_none=True) == {"nodes": 2, "gpus_per_node": 0, "cpus_per_node": 8}
    for remark in ("old is left out: it is INACTIVE", "empty is left out", "AllowAccounts=asr,tts", "DenyAccounts=tts"):
        assert remark in cluster_file.read_text()
    assert [finding for finding in compare(cluster, LIVE) if finding.level == "error"] == []


ENTRIES = {  # the entry of partition `mixed`, and the finding about it
    "{limits: {time: 1d, nodes: 2}}": None,
    "{limits: {time: 4d}}": ("error", "limits.time is 4-00:00:00, but SLURM allows 3-00:00:00"),
    "{limits: {time: 4d}, sbatch: {qos: long}}": ("note", "only if the QOS lifts"),
    "{limits: {memory: 1T}}": ("error", "SLURM allows 500G"),
    "{limits: {min_nodes: 1}}": ("error", "SLURM needs 2"),
    "{env: {TMPDIR: $SLURM_TMPDIR}}": ("note", "not expanded"),
    "{gpu_types: [a10]}": ("error", "Did you mean a100?"),
    "{gpu_types: [a100-80g], gpu_type_request: constraint}": None,
    "{slurm_partition: 'mixed,mixd'}": ("error", "SLURM has no partition mixd"),
    "{slurm_partition: 'null'}": ("note", "the partition is DOWN"),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_comparison(cluster_file, entry):
    cluster_file.write_text(f"partitions:\n  mixed: {entry}")
    findings = [finding for finding in compare(load_cluster(), LIVE) if finding.subject == "mixed"]
    if ENTRIES[entry] is None:
        assert findings == []
    else:
        (finding,) = findings
        assert finding.level == ENTRIES[entry][0]
        assert ENTRIES[entry][1] in finding.text
