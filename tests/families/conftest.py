import functools

import pytest

from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the folder of a family's tiny model."""
    return functools.cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family))
