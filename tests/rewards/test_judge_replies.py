import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.rewards.judge import NoReplyError, json_object
from art_unsloth.rewards.model_based import read_verdict

WRAPPINGS = st.sampled_from(
    [
        "@",
        "\n @\n",
        "```json\n@\n```",
        "My verdict:\n```\n@\n```\nThat is all.",
        '<think>Is it {"score": 0.123}?</think>\n@',
    ]
)
REASONS = st.lists(st.sampled_from([*'{}"\\é`a', '{"score":1}', "<think>", "</think>"]), max_size=5)


def read(wrapping, **verdict):
    return read_verdict(["score"], json_object(wrapping.replace("@", json.dumps(verdict))))


@given(WRAPPINGS, REASONS.map("_".join), st.floats(0, 1), st.sampled_from([float, str]))
def test_a_verdict_is_read_back_however_it_is_wrapped(wrapping, reason, score, notation):
    assert read(wrapping, reason=reason, score=notation(score)) == (reason, [score])


@given(
    WRAPPINGS,
    st.floats().filter(lambda number: not 0 <= number <= 1)
    | st.integers(min_value=2)
    | st.sampled_from([None, True, "high", [1], {"score": 1}, 10**400]),
)
def test_what_is_no_score_in_range_is_a_failure(wrapping, score):
    with pytest.raises(NoReplyError, match="not a number from 0 to 1"):
        read(wrapping, score=score)


@pytest.mark.parametrize(
    "start", ["It says", "<think>It says", "<think>Hm.</think>It says </think>"]
)
def test_json_that_is_only_quoted_is_no_verdict(start):
    with pytest.raises(NoReplyError, match="not a JSON object"):
        json_object(start + ' {"score": 1}')
