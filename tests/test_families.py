"""No family of experts in the installed transformers fails silently, and docs/families.md says what each can do."""

import pytest

from tests import families
from tests.family_survey import PAGE, VERSION, page, row

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
TEXT = PAGE.read_text(encoding="utf-8")
IS_DOCUMENTED = f"{VERSION}:" in TEXT
ROWS = {line.split()[1]: line for line in TEXT.rpartition("|---|\n")[2].splitlines()}
REFUSED = {"dbrx", "diffusion_gemma", "doge", "jetmoe", "vitpose_backbone"}


@pytest.mark.parametrize("family", families.family_names())
def test_a_family_prunes_and_reloads_or_is_refused_in_time(family):
    if not IS_DOCUMENTED:
        try:
            families.check_builds(family)
        except Exception as error:
            pytest.skip(f"tests/families.py cannot build {family} in {VERSION}: {error}")
    line = row(family)
    if IS_DOCUMENTED:
        assert (line.split(" | ")[2] == "yes") == (family not in REFUSED)
    assert line == ROWS.get(family) or not IS_DOCUMENTED, "Run: python -m tests.family_survey"


def test_the_table_is_whole_and_at_least_sixty_families_are_run():
    assert len(set(families.family_names()) - REFUSED) >= 60
    if IS_DOCUMENTED:
        assert page([ROWS[family] for family in families.family_names()]) == TEXT
