import pytest
import torch

from agentic_rl.core.segments import Segments
from agentic_rl.models.delta_net import CALL_TOKENS
from agentic_rl.trainers.hf import scan
from agentic_rl.trainers.hf.scan import NO_TOKEN, Scan
from tests.support.forests import group, groups, paths_of, random_forest, trunk_first, trunk_last


def scan_of(lengths, starts):
    return Scan(Segments.of_forest(lengths, starts), 3, torch.device("cpu"))


def test_each_token_follows_its_own_path_once(monkeypatch):
    monkeypatch.setattr(scan, "CHUNK", 2)
    monkeypatch.setattr(scan, "CALL_TOKENS", 6)
    for lengths, starts in map(random_forest, range(40)):
        planned, states, histories = scan_of(lengths, starts), {NO_TOKEN: []}, []
        inputs = planned.inputs.split([len(call.inputs) for call in planned.calls])
        for call, own in zip(planned.calls, inputs, strict=True):
            rows = torch.full((len(call.initial), 3 + call.width), NO_TOKEN)
            rows.view(-1)[call.inputs] = own
            cells, ends = [], []
            for row, initial in zip(rows.tolist(), call.initial.tolist(), strict=True):
                state = states[call.reads[initial]]
                assert row[:3] == ([NO_TOKEN] * 3 + state)[-3:]
                cells += [state + row[3 : 4 + n] for n in range(call.width)]
                ends.append([token for token in cells[-1] if token != NO_TOKEN])
            states.update(zip(call.writes, [ends[row] for row in call.final], strict=True))
            histories += [cells[cell] for cell in call.outputs]
        paths = zip(paths_of(lengths, starts), starts, strict=True)
        expected = [path[: n + 1] for path, start in paths for n in range(start, len(path))]
        assert len(histories) == len(expected)
        assert [histories[n] for n in planned.outputs] == expected


@pytest.mark.parametrize(
    ("forest", "most_calls"),
    [
        (group(500, 64, 50), 2),
        (groups(100, 16, 200, 16, 30), 6),
        (([32768], [0]), 16),
        (([30000] + [7] * 500, [0] * 501), 24),
        (trunk_first(200, 160, 300), 202),
        (trunk_last(200, 160, 300), 202),
    ],
)
def test_calls_grow_with_depth_and_memory_with_tokens(forest, most_calls):
    planned, (lengths, _) = scan_of(*forest), forest
    sizes = [len(call.initial) * call.width for call in planned.calls]
    assert len(sizes) <= most_calls
    assert max(sizes) <= CALL_TOKENS
    assert sum(sizes) <= 2 * sum(lengths)
    assert len(planned.inputs) <= 1.1 * sum(lengths)
    assert sum(len(call.writes) for call in planned.calls) <= sum(lengths) / 64
