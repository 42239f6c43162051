from hypothesis import given, settings
from hypothesis import strategies as st

from yafsdp_compile.agreement.turns import Proposal, choose_rank
from yafsdp_compile.distributed.meetings import Activity

routes = st.lists(st.lists(st.integers(0, 5), unique=True).map(sorted), min_size=2, max_size=4)


def play(routes, knows_order):
    """The calls that the ranks run together, if each goes its route forward and back."""
    steps = [
        [
            *((Activity.FORWARD, n) for n in route),
            (Activity.RETURN, 0),
            *((Activity.BACKWARD, -1 - n) for n in route[::-1]),
            (Activity.END, 0),
        ]
        for route in routes
    ]
    order = []
    while steps[0]:
        expects = [frozenset(program for activity, program in rest[1:] if activity is rest[0][0]) for rest in steps]
        wishes = [
            Proposal(*rest[0], expects=ahead if knows_order else frozenset()) for rest, ahead in zip(steps, expects)
        ]
        first = wishes[choose_rank(wishes)]
        order.append((first.activity, first.program))
        steps = [rest[1:] if first.joins(wish) else rest for rest, wish in zip(steps, wishes)]
    assert not any(steps)
    return order


@settings(max_examples=100, derandomize=True, deadline=None)
@given(routes, st.booleans())
def test_every_rank_gets_to_the_end_and_no_backward_begins_before_all_forwards_end(routes, knows_order):
    activities = [activity for activity, _ in play(routes, knows_order)]
    assert activities == sorted(activities, key=list(Activity).index)
    assert activities.count(Activity.RETURN) == activities.count(Activity.END) == 1


@settings(max_examples=100, derandomize=True, deadline=None)
@given(routes.map(lambda routes: routes[:2]))
def test_two_ranks_that_know_their_routes_run_each_call_once(routes):
    assert len(play(routes, True)) == 2 * len(set().union(*routes)) + 2


def test_what_cannot_be_served():
    forward, backward = Proposal(Activity.FORWARD, 1), Proposal(Activity.BACKWARD, 2)
    assert choose_rank([backward, forward]) == 1
    assert choose_rank([backward, Proposal(Activity.FORWARD, 1, repeats=True)]) is None
    assert choose_rank([backward, Proposal(Activity.FORWARD, 1, writes=1)]) is None
    assert choose_rank([backward, Proposal(Activity.OTHER, 3)]) is None
    assert choose_rank([Proposal(Activity.FORWARD, 1, writes=1, calls=calls) for calls in (1, 2)]) is None
    assert (
        choose_rank([Proposal(Activity.BACKWARD, 2, modes=(("no_sync", inside),)) for inside in (False, True)]) is None
    )
