"""What a call on another stream waits for, with stand-ins for CUDA's streams."""

from unittest import mock

import pytest
import torch

from ferry import _order


@pytest.mark.parametrize(
    "calls, waits, records",
    [
        ("a a a", "", 0),
        ("a b a b", "stream event event", 3),
        ("a1 a b a", "stream stream", 0),
        ("a b a1 b1 a1", "stream event event", 4),
        ("a b b1 a2", "stream", 3),
        ("a b b1 b a", "stream stream", 2),
    ],
)
def test_it_is_the_last_call_unless_a_replay_may_have_followed(monkeypatch, calls, waits, records):
    """A call is named by its stream, and by its capture if it is in one."""
    seen, end, order = [], mock.Mock(), _order.Order(torch.device("cpu"))
    streams = {name: mock.Mock(cuda_stream=ord(name), capture=0) for name in "ab"}
    monkeypatch.setattr(_order, "_capture_of", lambda stream: stream.capture)
    monkeypatch.setattr(torch.cuda, "Event", lambda: end)
    for call in calls.split():
        stream, capture = streams[call[0]], int(call[1:] or 0)
        for each in streams.values():
            each.capture = capture if each is stream or each.capture == capture else 0
        stream.wait_event = lambda _: seen.append("event")
        stream.wait_stream = lambda _: seen.append("stream")
        monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock(return_value=stream))
        monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", capture.__bool__)
        if stream.cuda_stream != order.address:
            order.stream_change()
        order.call_end(stream)
    assert (seen, end.record.call_count) == (waits.split(), records)
