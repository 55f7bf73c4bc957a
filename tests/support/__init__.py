"""What the tests share: seeded cases, the dense reference and the judge, with their own tests."""

from pathlib import Path

ROOT = Path(__file__).parents[2]  # a subprocess that imports `tests` starts here
