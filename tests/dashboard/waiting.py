import time


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def points(follower, key="reward"):
    found = follower.history.series().get(key)
    return tuple(each.tolist() for each in found) if found else ([], [])
