"""Which labels stand for nothing happening."""

import pytest

from edgevid.bundle import Output


@pytest.mark.parametrize(
    ("labels", "named", "actions"),
    [
        ("fight no_fight", "", "fight"),
        ("Fight NonFight", "", "Fight"),
        ("falling not-falling waving", "", "falling waving"),
        ("wave Nothing no_action", "", "wave"),
        ("no_helmet vest nod", "", "no_helmet vest nod"),
        ("helmet no_helmet", "helmet", "no_helmet"),
        ("idle not_idle", "", "not_idle"),
    ],
)
def test_the_absence_of_an_action_makes_no_events(labels, named, actions):
    output = Output("action", tuple(labels.split()), background=tuple(named.split()))
    assert list(output.event_thresholds()) == actions.split()
