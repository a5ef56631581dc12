"""From scored probes to findings, with each fault reported once."""

from collections.abc import Iterator, Sequence

from art_unsloth.preflight.audit import reward_faults, total_faults
from art_unsloth.preflight.audit.terms import Finding, Term
from art_unsloth.preflight.audit.trials import Trial
from art_unsloth.types import Reward


def find_faults(
    trials: Sequence[Trial],
    rewards: Sequence[Reward],
    unreachable: set[str],
    is_whole: bool,
    is_only_prompted: bool,
) -> Iterator[Finding]:
    """Perhaps no probe can satisfy the `unreachable`. `is_whole` says that the total is known.

    `is_only_prompted` says that nothing but the prompts can show the model a form.
    """
    terms = [Term(reward, trials) for reward in rewards]
    explained = False  # the total would only repeat what a reward's own finding says
    any_grades = any(term.grades for term in terms)
    for term in terms:
        yield from reward_faults.crashes(term)
        if not term.reward.weight:
            continue
        yield from reward_faults.not_repeatable(term)
        yield from reward_faults.line_breaks(term)
        found = reward_faults.wrong_grading(term)
        constant = [] if found or term.name in unreachable else list(reward_faults.constant(term))
        yield from found or constant
        if is_only_prompted and not found:
            yield from reward_faults.unasked_form(term)
        explained = explained or bool(found) or (bool(constant) and not any_grades)
    terms = [term for term in terms if term.reward.weight]
    # A reply on which a reward raises has no true total.
    if not is_whole or not terms or any(t.name in each.crashes for t in terms for each in trials):
        return
    if not terms[0].answered:
        yield from total_faults.only_length_counts(terms)
        return
    if not explained:
        yield from total_faults.outranked(terms)
    yield from total_faults.giving_up_wins(terms)
