"""Which transport is chosen, from sysfs trees laid out as adapters' drivers do."""

from dataclasses import replace

import pytest

from ddp_launch.transport.selection import Host, decide, route_for, shared_networks
from ddp_launch.transport.vendors import (
    EXCLUDE,
    INCLUDE,
    Wiring,
    beside_exclusion,
    users_settings,
    variables_for,
    vendor_of,
)
from ddp_watchdog.launch.settings import resolve_settings
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.network import Interface
from ddp_watchdog.model.route import Choice, Route
from ddp_watchdog.system.adapters import read_ports

AUTO, TCP, IB = Choice("auto"), Choice("tcp"), Choice("ib")
EDR = {
    "state": "4: ACTIVE",
    "phys_state": "5: LinkUp",
    "link_layer": "InfiniBand",
    "rate": "100 Gb/sec (4X EDR)",
    "counters/port_rcv_data": "250",
    "counters/symbol_error": "0",
    "counters/link_downed": "3",
}
DOWN = EDR | {"state": "1: DOWN", "phys_state": "3: Disabled", "rate": "2.5 Gb/sec (1X SDR)"}
ROCE = EDR | {"link_layer": "Ethernet", "gid_attrs/ndevs/0": "eth0", "gid_attrs/ndevs/1": None}


@pytest.fixture
def hosts(tmp_path):
    """Makes a host for each {device: [port, ...]}. A file whose text is None cannot be read."""

    def make(*layouts):
        made = []
        for number, devices in enumerate(layouts, start=1):
            root = tmp_path / f"{len(list(tmp_path.iterdir()))}"
            root.mkdir()
            for device, ports in devices.items():
                files = {"fw_ver": "16.35.2000", "device/net/ib0/dev_port": "0"}
                if ports[0]["link_layer"] != "InfiniBand":
                    del files["device/net/ib0/dev_port"]
                for index, port in enumerate(ports, start=1):
                    files |= {f"ports/{index}/{name}": text for name, text in port.items()}
                for name, text in files.items():
                    path = root / "class/infiniband" / device / name
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.mkdir() if text is None else path.write_text(f"{text}\n")
            interfaces = (
                Interface("docker0", "172.17.0.1/16"),
                Interface("eth0", f"10.0.0.{number}/24", megabits=1000),
                Interface("ib0", f"10.9.0.{number}/24", megabits=100_000),
                Interface("lo", "127.0.0.1/8"),
            )
            made.append(Host(f"n{number}", interfaces, tuple(read_ports(root))))
        return made

    return make


def test_a_port_is_read_with_its_counters_in_bytes(hosts):
    odd = EDR | {"rate": None, "counters/port_rcv_data": "N/A (no PMA)"}
    full = EDR | {"counters/port_rcv_data": str(2**32 - 1)}
    usual, unreadable, saturated = hosts({"mlx4_0": [EDR, odd, full]})[0].ports
    assert (usual.name, usual.active, usual.gigabits) == ("mlx4_0:1", True, 100)
    assert (usual.received, usual.errors, usual.interfaces) == (1000, {"link_downed": 3}, ("ib0",))
    assert (unreadable.gigabits, unreadable.received, saturated.received) == (0, None, None)


@pytest.mark.parametrize(
    ("devices", "used"),
    [
        ({"mlx5_0": [EDR]}, ["mlx5_0:1"]),
        ({"mlx4_0": [DOWN, EDR]}, ["mlx4_0:2"]),
        ({"mlx5_0": [EDR], "mlx5_1": [EDR]}, ["mlx5_0:1", "mlx5_1:1"]),
        ({"mlx5_0": [ROCE], "mlx5_1": [EDR]}, ["mlx5_1:1"]),
        ({"bnxt_re0": [ROCE]}, ["bnxt_re0:1"]),
        ({"mlx5_0": [EDR | {"state": "2: INIT"}]}, ["ib0"]),
        ({"efa_0": [EDR | {"link_layer": "Unspecified"}]}, []),
        ({"hfi1_0": [EDR]}, []),
    ],
)
def test_auto_takes_the_best_active_ports(hosts, devices, used):
    pair = hosts(devices, devices)
    assert list(route_for(decide(AUTO, pair).choice, pair[1]).devices) == used


def test_after_rdma_comes_tcp_on_another_adapter(hosts):
    decision = decide(AUTO, hosts({"mlx5_0": [EDR]}, {"mlx5_3": [EDR]}))
    assert [choice.iface for choice in decision.alternatives] == ["10.0.0.0/24", "10.9.0.0/24"]


def test_one_host_without_a_port_means_tcp_or_a_refusal(hosts):
    three = hosts({"mlx5_0": [EDR]}, {"mlx5_0": [DOWN]}, {"mlx5_0": [EDR]})
    assert decide(AUTO, three).choice.transport == "tcp"
    assert "host n2" in decide(AUTO, three).warning
    with pytest.raises(UsageError, match=r"host n2 has no active.*mlx5_0:1 \(InfiniBand, DOWN"):
        decide(IB, three)


@pytest.mark.parametrize("iface", ["mlx5_0", "mlx5_0:1", "eth0", "10.0.0.0/16"])
def test_iface_picks_a_port_by_any_of_its_names(hosts, iface):
    pair = hosts(*[{"mlx5_0": [ROCE], "mlx5_1": [EDR]}] * 2)
    assert route_for(decide(Choice("ib", iface), pair).choice, pair[0]).devices == ("mlx5_0:1",)


@pytest.mark.parametrize(
    ("iface", "words"),
    [
        ("eth9", "has docker0"),
        ("10.5.0.0/16", "matches no"),
        ("docker0", "same address"),
        ("lo", "same"),
    ],
)
def test_an_iface_that_cannot_work_is_refused(hosts, iface, words):
    with pytest.raises(UsageError, match=words):
        decide(Choice("tcp", iface), hosts({}, {}))


def test_shared_networks_pass_over_decoys_and_find_routed_ones():
    def host(number, *interfaces):
        return Host(f"n{number}", tuple(Interface(*fields) for fields in interfaces))

    one = host(1, ("virbr0", "10.1.0.1/24"), ("eno1", "10.2.0.1/24"), ("bond0", "10.3.1.1/24"))
    two = host(2, ("virbr0", "10.1.0.2/24"), ("enp3", "10.2.0.2/24"), ("bond0", "10.3.2.1/24"))
    assert shared_networks([one, two]) == ["10.2.0.0/24", "bond0", "10.1.0.0/24"]
    unplugged = host(2, ("eno1", "10.2.0.2/24", False))
    assert shared_networks([one, unplugged]) == []
    assert "--iface" in decide(AUTO, [one, unplugged]).warning


OVER_TCP = Wiring(Route("tcp", "10.0.0.0/24", ("eth0",)), insisted=True, no_shm=True)
OVER_IB = Wiring(Route("ib", "", ("mlx5_0:1",)), insisted=True)
OPEN_MPI = vendor_of("Open MPI v4.1.4, package: Debian")


@pytest.mark.parametrize(
    ("library", "wiring", "expected"),
    [
        ("Open MPI v5.0.11", OVER_TCP, "pml=ob1 btl=tcp,self btl_tcp_if_include=10.0.0.0/24"),
        ("Open MPI v5.0.11", OVER_IB, "pml=ucx UCX_NET_DEVICES=mlx5_0:1"),
        (
            "MPICH Version: 4.3",
            OVER_TCP,
            "UCX_TLS=tcp,self,cuda FI_TCP_IFACE=eth0 MPIR_CVAR_NOLOCAL=1",
        ),
        ("MPICH Version: 4.3", OVER_IB, "FI_PROVIDER=verbs UCX_TLS=ib,sm,self,cuda"),
        ("Intel(R) MPI Library 2021", OVER_TCP, "FI_PROVIDER=tcp I_MPI_FABRICS=ofi"),
        ("Intel(R) MPI Library 2021", OVER_IB, "FI_PROVIDER=mlx"),
    ],
)
def test_each_vendor_gets_its_variables(library, wiring, expected):
    variables, overruling = variables_for(vendor_of(library), wiring, {})
    given = {f"{name.removeprefix('OMPI_MCA_')}={value}" for name, value in variables.items()}
    assert given >= set(expected.split())
    assert overruling == []


def test_the_users_own_settings_win(monkeypatch, tmp_path):
    auto = replace(OVER_IB, insisted=False)
    variables, overruling = variables_for(OPEN_MPI, auto, {"OMPI_MCA_btl": "tcp,self"})
    assert (list(variables), overruling) == (["UCX_NET_DEVICES"], ["OMPI_MCA_btl=tcp,self"])

    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text("btl_tcp_if_exclude = lo  # mine\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    variables, overruling = variables_for(OPEN_MPI, OVER_TCP, users_settings({}))
    assert "OMPI_MCA_btl_tcp_if_include" not in variables
    assert overruling == ["OMPI_MCA_btl_tcp_if_exclude=lo"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("DDP_TRANSPORT", "fast"), ("DDP_IFACE", "10.0.0.0/99"), ("DDP_IFACE", "10.0.0.1")],
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name):
        resolve_settings()


@pytest.mark.parametrize(
    ("excluded", "ours"), [(["lo", "docker0"], "lo,docker0,eth0"), (["10.1.0.0/16"], None)]
)
def test_a_sites_excluded_interfaces_combine_with_our_choice(excluded, ours):
    interfaces = [Interface("eth0", "10.0.0.2/24"), Interface("eth1", "10.1.0.2/24")]
    variables, overruling = beside_exclusion({INCLUDE: "10.1.0.0/24"}, excluded, "eth1", interfaces)
    assert variables == ({EXCLUDE: ours} if ours else {})
    assert bool(overruling) == (ours is None)
