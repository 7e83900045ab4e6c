"""`make test-lowest` runs outside CI, so CI checks that its list has not gone stale."""

from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_tests_that_run_on_the_lower_bounds_exist():
    for line in (ROOT / "tests/lowest.txt").read_text().splitlines():
        file, _, name = line.partition("::")
        source = (ROOT / file).read_text()
        assert not name or f"def {name.partition('[')[0]}(" in source, line
