import pytest

from art_unsloth.dashboard.runs import read_groups, step_range
from art_unsloth.dashboard.tabs.rollouts import find_step, matching
from tests.written_runs import rollout, write_rollouts, write_run


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path / "run")


def test_a_step_is_read_as_its_groups(folder):
    write_rollouts(folder, *(rollout(s, g, t) for s in (1, 3, 5) for g in (0, 1) for t in (0, 1)))
    assert step_range(folder.path) == (1, 5)
    assert read_groups(folder.path, 3) == [[rollout(3, g, t) for t in (0, 1)] for g in (0, 1)]
    assert read_groups(folder.path, 4) == read_groups(folder.path, 6) == []


def test_a_torn_row_and_a_very_long_one_leave_the_range_right(folder):
    assert step_range(folder.path) is None
    write_rollouts(folder, rollout(1), rollout(2, text="long " * 100_000))
    with folder.rollouts.open("a") as file:
        file.write('{"step": 3, "gro')
    assert step_range(folder.path) == (1, 2)


def test_a_link_to_another_file_is_not_read(folder, tmp_path):
    other = write_run(tmp_path / "other")
    write_rollouts(other, rollout(1))
    folder.rollouts.symlink_to(other.rollouts)
    assert read_groups(folder.path, 1) == []


@pytest.mark.parametrize(
    ("wanted", "of_live", "of_dead"),
    [
        ("all", [2, 2, 1, 0], 2),
        ("best", [2, 2], 0),
        ("worst", [0], 0),
        ("dead", [], 2),
        ("cut off", [1, 0], 0),
    ],
)
def test_filters(wanted, of_live, of_dead):
    stops = [(1, "turn_limit"), (2, "done"), (0, "token_limit"), (2, "error")]
    live = [rollout(1, total=total, stop_reason=stop) for total, stop in stops]
    assert [row["total"] for row in matching(live, wanted)] == of_live
    assert len(matching([rollout(1, total=1.2), rollout(1, total=1.2 + 1e-9)], wanted)) == of_dead


def test_searching_skips_steps_with_no_match(folder):
    write_rollouts(folder, *(rollout(s, 0, t * (s != 4)) for s in range(1, 8) for t in (0, 1)))
    assert find_step(folder.path, 1, 1, "dead") == find_step(folder.path, 9999, -1, "dead") == 4
    assert find_step(folder.path, 5, 1, "dead") is None
