import json

import pytest

from difflab import cli


@pytest.fixture
def run(tmp_path):
    """Runs an example in this process, and returns its result.json with its folder."""

    def run(example, *options, out="run"):
        cli.main(["run", example, "--out", str(tmp_path / out), *map(str, options)])
        return json.loads((tmp_path / out / "result.json").read_text()) | {"folder": tmp_path / out}

    return run
