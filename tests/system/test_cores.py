"""Placement on machines that are written out as Linux shows them."""

from exptrain.system.cores import in_best_order, in_teams


def machine(root, sockets, nodes_each, cores_each, *, interleaved):
    """With two logical cores for each physical one. Returns the NUMA node of each."""
    physical, node_of = sockets * nodes_each * cores_each, {}
    for core in range(2 * physical):
        first = core % physical
        node = node_of[core] = first % (sockets * nodes_each) if interleaved else first // cores_each
        folder = root / f"cpu{core}"
        (folder / f"node{node}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/physical_package_id").write_text(f"{node // nodes_each}\n")
        (folder / "topology/core_id").write_text(f"{first % cores_each}\n")
        (folder / "topology/thread_siblings_list").write_text(f"{first},{first + physical}\n")
    return node_of


def teams(order, size, count):
    return [order[start : start + size] for start in range(0, size * count, size)]


def test_two_sockets_of_twelve_fill_one_socket_then_the_other_then_the_siblings(tmp_path):
    machine(tmp_path, 2, 1, 12, interleaved=True)
    order = in_best_order(set(range(48)), tmp_path)
    assert order[:24] == [*range(0, 24, 2), *range(1, 24, 2)]
    assert in_teams(set(range(48)), 1, tmp_path) == order


def test_the_threads_of_a_rank_stay_on_one_node_while_physical_cores_last(tmp_path):
    node_of = machine(tmp_path, 2, 1, 12, interleaved=False)
    order = in_teams(set(range(48)), 8, tmp_path)
    assert [{node_of[core] for core in team} for team in teams(order, 8, 3)] == [{0}, {1}, {0, 1}]
    assert sorted(order[:24]) == list(range(24))
    assert sorted(order) == list(range(48))


def test_several_nodes_in_a_socket_and_a_grant_of_only_some_cores(tmp_path):
    node_of = machine(tmp_path, 1, 4, 6, interleaved=True)
    granted = set(range(48)) - {0, 5}
    order = in_teams(granted, 4, tmp_path)
    assert [len({node_of[core] for core in team}) for team in teams(order, 4, 4)] == [1] * 4
    assert len({core % 24 for core in order[:24]}) == 24
