"""A keeper that reads its grace while the supervisor changes it finds the old time or the new one."""

from concurrent.futures import ThreadPoolExecutor

from nbdist._host.lifetime import Allowance


def test_a_time_that_is_being_changed_is_never_missing(tmp_path):
    def change_often():
        for _ in range(300):
            Allowance.GRACE.write(tmp_path, 1e6)
            Allowance.GRACE.write(tmp_path, 30.0)

    Allowance.GRACE.write(tmp_path, 30.0)
    seen = {Allowance.GRACE.read(tmp_path)}
    with ThreadPoolExecutor(1) as executor:
        changing = executor.submit(change_often)
        while not changing.done():
            seen.add(Allowance.GRACE.read(tmp_path))
    changing.result()
    assert seen <= {30.0, 1e6}
