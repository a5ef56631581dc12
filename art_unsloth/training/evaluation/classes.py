"""How a classification went for each of its labels."""

from collections import Counter
from collections.abc import Sequence

from art_unsloth.rewards.rule_based import GIVEN_LABEL
from art_unsloth.runs.files import Row
from art_unsloth.training.evaluation.verdict import compare_by
from art_unsloth.training.job import Job

_CONFUSIONS = 10


def classes(job: Job, before: Sequence[Row], after: Sequence[Row]) -> Row:
    """The result for each label and the commonest confusions, if the tasks have labels."""

    def confused(rows: Sequence[Row]) -> Counter[tuple[str, str | None]]:
        wrong = (row for row in rows if row["scores"].get("correctness") == 0)
        return Counter((str(row["answer"]), row["reasons"].get(GIVEN_LABEL)) for row in wrong)

    def label(row: Row) -> str:
        return "" if row["answer"] is None else str(row["answer"]).strip()

    if not any(task.labels for task in job.eval_tasks):
        return {}
    earlier = confused(before)
    confusions = [
        {"answer": answer, "given": given, "before": earlier[answer, given], "after": count}
        for (answer, given), count in confused(after).most_common(_CONFUSIONS)
    ]
    by_label = compare_by(label, before, after, job.metric, job.rewards)
    return {"classes": by_label, "confusions": confusions}
