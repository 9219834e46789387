import os

import pytest

if os.environ.get("TEST_DEVICE") != "gpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ |= {
    "FERRY_PROVIDER": "tcp",
    "FERRY_RANKS_PER_NODE": "2",
    "FERRY_TIMEOUT_MS": "20000",
    "FERRY_GDR": "off",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@pytest.fixture(scope="session", autouse=True)
def stop_ranks():
    yield
    import ranks

    ranks.stop()
