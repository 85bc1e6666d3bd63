"""A site's memory must not grow with the rounds."""

import gc

import pytest
from support import round_of, run, site_of, table_experiment

from fedekd_app.config.loading import load_settings
from fedekd_app.federation.client import app


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["plus.solver = 'admm'", "plus.solver = 'newton'", "privacy.epsilon = 8"])
def test_a_round_leaves_nothing_of_ours_to_the_garbage_collector(setting, tmp_path, no_pages, few_trees):
    """It goes by the count of objects and not their size, so a cycle would keep a site's rows for many rounds."""
    left = []

    def watched(message, context):
        if (round_of(message), site_of(context)) != (3, 0):
            return app(message, context)
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            reply = app(message, context)
            gc.collect()
            left.append({type(one) for one in gc.garbage if str(type(one).__module__).startswith("fedekd_app")})
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
        return reply

    head = f"rounds = 4\ntrain.epochs = 1\n{setting}"
    run(tmp_path / "out", load_settings(table_experiment(tmp_path, ("a", "b", "c"), head=head)), watched)
    assert left and not any(left)
