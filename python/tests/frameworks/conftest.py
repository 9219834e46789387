"""The frameworks' own classes on ferry. test/builds/frameworks.sh installs and runs them."""

import os

# They would otherwise look for this machine's address, and report their use.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
