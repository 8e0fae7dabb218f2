from fedtide import simulate
from support import bowls
from support.processes import ledger

CENTRES = [[1.0, 0.0], [0.0, 2.0], [-1.0, 0.0], [3.0, 3.0]]


def test_probes_over_grpc_read_what_simulated_ones_do(fedtide, tmp_path):
    tables = {"rounds": 4, "task": {"noise": 1.0}, "clients": {"per_round": 2}, "probes": {"every": 2}}
    file = bowls.write(tmp_path, CENTRES, local={"engine": "single"}, **tables)
    server, clients = fedtide.server(file), [fedtide.client(file, ids) for ids in ("0-1", "2-3")]
    simulate(file, out=tmp_path / "simulated")
    simulate(file, out=tmp_path / "plain", overrides={"probes.every": 0})
    for process in server, *clients:
        process.succeeds()
    real, simulated = (
        [record["probe"] | {"cost": None} for record in ledger(tmp_path / run) if "probe" in record]
        for run in ("run", "simulated")
    )
    assert [probe["answered"] for probe in real] == [4, 4, 4]
    assert real == simulated
    assert bowls.point(tmp_path / "run") == bowls.point(tmp_path / "plain")
