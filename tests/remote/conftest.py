import json

import pytest

from tests.remote.servers import SERVE, STOCK, TOKENS, http_process


@pytest.fixture(scope="package")
def our_url(tmp_path_factory):
    """`agentlab serve --http` in a subprocess, with a token for each of two accounts."""
    tokens = tmp_path_factory.mktemp("serve") / "tokens.json"
    tokens.write_text(json.dumps(TOKENS))
    with http_process([*SERVE, "--http", "0", "--tokens", str(tokens)]) as (_, url):
        yield url


@pytest.fixture(scope="package")
def stock_url():
    with http_process([*STOCK, "http"]) as (_, url):
        yield url
