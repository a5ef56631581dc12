from tests.backends.conftest import portable

__all__ = ["portable"]
