"""One script for each experiment."""

from pathlib import Path

CAT = Path(__file__).parent / "data" / "cat.png"
