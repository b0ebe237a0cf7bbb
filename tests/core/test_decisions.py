"""A replay repeats a job's decisions, whatever the number of clock readings."""

import time

from podium.decisions import Clock
from podium.effort import Effort


def count_rounds(effort, readings_per_round):
    round_count = 0
    while not effort.should_stop("rounds"):
        round_count += 1
        for _ in range(readings_per_round):
            effort.now()
    return round_count


def test_decisions_replay_with_more_clock_readings():
    effort = Effort(time.time() + 0.05)
    round_count = count_rounds(effort, readings_per_round=0)
    assert effort.now.decisions["rounds"][-1] == (True, 1)
    replay = Effort(effort.deadline, now=Clock(effort.now.ticks, effort.now.decisions))
    assert count_rounds(replay, readings_per_round=3) == round_count


def test_direct_readings_replay_beside_decisions():
    def read_times(effort):
        return [(effort.now(), effort.should_stop("rounds")) for _ in range(5)]

    effort = Effort(time.time() + 100)
    expected = read_times(effort)
    assert read_times(Effort(effort.deadline, now=Clock(effort.now.ticks, effort.now.decisions))) == expected
