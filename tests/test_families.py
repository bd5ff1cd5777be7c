"""No family of experts in the installed transformers fails silently, and docs/families.md says what each can do."""

import pytest

from tests import families, sublayer_survey
from tests.family_survey import VERSION, page, row, split_page

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
TEXT, _ = split_page()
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


#: Whether heads, and sublayers, are pruned. Each family does something unusual.
UNUSUAL = {
    "albert": (True, False),  # its attention module holds the residual sum and the norm
    "altclip": (True, True),  # no single table of token embeddings
    "big_bird": (False, False),  # swaps its attention module for short inputs
    "deepseek_ocr2": (True, True),  # derives the width of its heads anew when its config is read
    "falcon": (False, True),  # one key and value head
    "gpt_neox": (True, True),  # a fused projection that runs head by head
    "siglip": (True, True),  # attention in its pooling head
    "siglip2": (True, True),  # initialises its projections on loading
    "switch_transformers": (True, True),  # its encoder refuses use_cache=True
    "t5gemma2": (True, False),  # self-attention and cross-attention in one module
}


@pytest.mark.parametrize("family", families.installed(*UNUSUAL))
def test_unusual_attention_is_pruned_or_refused(family):
    if (built := sublayer_survey.runnable(family)) is None and not IS_DOCUMENTED:
        pytest.skip(f"tests/sublayer_survey.py cannot build {family} in {VERSION}")
    for structure, is_pruned in zip(("head", "layer"), UNUSUAL[family], strict=True):
        expected = ("pruned" if is_pruned else "refused") if IS_DOCUMENTED else ("pruned", "refused")
        assert sublayer_survey.outcome(*built, structure).startswith(expected)
