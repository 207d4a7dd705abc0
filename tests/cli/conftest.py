import json

import pytest

from robofeed.cli import main


@pytest.fixture
def tool(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run
