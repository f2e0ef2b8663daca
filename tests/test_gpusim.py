import pytest

from support.host import PROGRAMS, PYTHON


@pytest.mark.gpu
@pytest.mark.parametrize("torch", ["newest", "oldest"])
def test_a_cuda_graph_holds_its_pool_until_it_is_deleted(hosts, request, torch):
    host = hosts(python=PYTHON if torch == "newest" else request.getfixturevalue("oldest_torch_python"))
    result = host.finish(host.python, PROGRAMS / "graph_pool.py")
    assert result.returncode == 0, result.stderr
    with_graph, without = map(int, result.stdout.split())
    assert with_graph - without >= 64
