"""The order of NCCL's kernels on a GPU, without a GPU."""

import pytest

from nbdist._guard.backends.nccl.launches import Communicator, Launch, merged


@pytest.mark.parametrize(
    ("clocks", "completed", "result"),
    [
        ([], {}, {}),
        ([{"a": 1}, {"b": 2}], {}, {"a": 1, "b": 2}),
        ([{"a": 3, "b": 1}, {"a": 2, "b": 4}], {}, {"a": 3, "b": 4}),
        ([{"a": 3, "b": 1}], {"a": 2, "b": 1}, {"a": 3}),
    ],
)
def test_merging(clocks, completed, result):
    communicators = {"a": Communicator(), "b": Communicator()}
    for name, position in completed.items():
        communicators[name].completed = position

    def clock_of(positions):
        return {communicators[name]: position for name, position in positions.items()}

    assert merged(*map(clock_of, clocks)) == clock_of(result)


def launch_on(communicator, stream):
    launch = Launch([], communicator, stream)
    communicator.pending[launch.position] = launch
    communicator.launched = launch.position
    communicator.clock = launch.clock
    return launch


@pytest.mark.parametrize(
    ("completed", "done"),
    [("a1", {"a1"}), ("a2", {"a1", "a2"}), ("b1", {"a1", "b1"}), ("b2", {"a1", "b1", "b2"})],
)
def test_a_completed_kernel_shows_that_all_before_it_have_completed(completed, done):
    a, b = Communicator(), Communicator()
    launches = {"a1": launch_on(a, {}), "a2": launch_on(a, {})}
    launches["b1"] = launch_on(b, launches["a1"].clock)  # its stream has waited for a1
    launches["b2"] = launch_on(b, {})
    assert {name for name, launch in launches.items() if launch.is_in(launches[completed].clock)} == done
    launches[completed].complete()
    assert {*a.unfinished(), *b.unfinished()} == {launch for name, launch in launches.items() if name not in done}
