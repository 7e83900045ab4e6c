from tests.evaluate.conftest import classes, colours, pool

__all__ = ["classes", "colours", "pool"]
