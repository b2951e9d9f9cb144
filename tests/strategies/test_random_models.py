"""Random models from awkward parts give a plain loop's numbers or, where nothing could, the run says why.

For more of them: `python -m tests.strategies.random_models 0 1000`.
"""

import pytest

from tests.strategies.random_models import Case, outcome


@pytest.mark.parametrize("seed", range(25))
def test_a_random_model_equals_a_plain_loop_or_is_told_why_not(seed):
    result, detail = outcome(case := Case.of(seed))
    assert result in ("equal", "told"), f"{case}: {detail}"
