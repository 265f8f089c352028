"""What becomes of the globals of pushed and pulled code, and of the changes that clients make to their processes."""

from nbdist._protocol import moved_globals
from nbdist._protocol.environment import Change, ChangeMerger, EnvironmentChanges
from nbdist._protocol.transfers import BOUND_NAMES, Parcel
from support import table


def test_a_global_need_not_travel_if_every_rank_has_it():
    assert moved_globals.not_needed({0: {"a": "1", "b": "1"}, 1: {"a": "2"}}) == {"a", *BOUND_NAMES}


@table(
    ("used", "own", "is_noted"),
    {
        "the same value": ({"a": "1"}, {"a": "1"}, False),
        "another value": ({"a": "1"}, {"a": "2"}, True),
        "values that cannot be compared": ({"a": None}, {"a": None}, True),
        "the rank has none": ({"a": "1"}, {}, False),
        "a name that nbdist binds": ({"rank": "1"}, {"rank": "2"}, False),
    },
)
def test_a_push_says_where_a_rank_keeps_its_own_global(used, own, is_noted):
    notes = moved_globals.kept_note(used, {3: own})
    assert bool(notes) == is_noted
    assert all(note.startswith("Rank 3") and note.endswith("%dist_push a") for note in notes)


@table(
    ("brought", "own", "notes"),
    {"it came along": ({"a": None}, {}, 0), "the rank has it": ({}, {"a": "1"}, 0), "neither": ({}, {}, 1)},
)
def test_a_push_says_which_global_a_rank_lacks(brought, own, notes):
    assert len(moved_globals.lacking_note(Parcel(used=("a",), brought=brought), {0: own})) == notes


@table(
    ("brought", "apart"),
    {
        "from one rank": ([{"a": None}], set()),
        "from one rank, with its number": ([{"a": b"1", "rank": b"0"}], {"rank"}),
        "equal": ([{"a": b"1"}, {"a": b"1"}], set()),
        "one differs": ([{"a": b"1", "b": b"1"}, {"a": b"1", "b": b"2"}], {"a", "b"}),
        "on one rank only": ([{"a": b"1"}, {}], {"a"}),
        "pulled itself, as a list": ([{"f": b"1"}, {"f": b"1"}], {"f"}),
    },
)
def test_pulled_code_keeps_globals_that_one_variable_cannot_stand_for(brought, apart):
    assert moved_globals.kept_apart([Parcel(names=("f",), brought=each) for each in brought]) == apart


def history(*changes):
    return EnvironmentChanges(tuple(Change(number, *change) for number, change in enumerate(changes, 1)))


ONE, TWO, DATA = ("variable", "LR", "1"), ("variable", "LR", "2"), ("folder", "", "/data")


@table(
    ("cells", "merged", "is_new"),
    {
        "nothing": ([("a", None)], [], False),
        "a change": ([("a", history(ONE))], ["1"], True),
        "the same history again": ([("a", history(ONE)), ("a", history(ONE))], ["1"], False),
        "the latest wins": ([("a", history(ONE)), ("b", history(TWO))], ["2"], True),
        "an old change does not come back": (
            [("a", history(ONE)), ("b", history(TWO)), ("a", history(ONE))],
            ["2"],
            False,
        ),
        "the pool's own folder": ([("a", history(("folder", "", "/home")))], [], False),
        "a new client joins in the present folder": ([("a", history(DATA)), ("b", None)], ["/data"], False),
        "each client gets its folder back": ([("a", None), ("b", history(DATA)), ("a", None)], ["/home"], True),
    },
)
def test_the_changes_of_several_clients_merge(cells, merged, is_new):
    merger = ChangeMerger("/home")
    news = [merger.add(client, sent) for client, sent in cells]
    changes = merger.merged.changes if merger.merged else ()
    assert ([change.value for change in changes], news[-1]) == (merged, is_new)
