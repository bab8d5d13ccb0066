import pytest

from workers.agent import reachable_broker


@pytest.mark.parametrize(
    ("given", "server", "instead", "used"),
    [
        ("redis://u:p@127.0.0.1:7000/2", "https://tuning.example", None, "redis://u:p@tuning.example:7000/2"),
        ("rediss://u:p@localhost/0", "http://[fd00::1]:8000", None, "rediss://u:p@[fd00::1]:6379/0"),
        ("redis://u:p@127.0.0.1:7000/0", "http://localhost:8000", None, "redis://u:p@127.0.0.1:7000/0"),
        ("redis://u:p@queue.example/0", "https://tuning.example", None, "redis://u:p@queue.example/0"),
        ("rediss://u:p@localhost:6380/0", "https://api:8000", "redis://redis:6379", "redis://u:p@redis:6379/0"),
    ],
)
def test_a_board_finds_redis_from_where_it_stands(given, server, instead, used):
    assert reachable_broker(given, server, instead) == used
