"""`resurge notify`, with the real apprise and an endpoint on this machine."""

import json

import pytest
from support import assert_one_line_error, run
from web import Endpoint, secret_file


@pytest.fixture
def inbox():
    with Endpoint() as endpoint:
        yield endpoint


def test_it_lists_and_tests_routes_without_showing_their_urls(tmp_path, inbox):
    def notify(urls, *options):
        secret_file(tmp_path / "urls", urls)
        (tmp_path / "empty.yaml").write_text(f"notify: {{urls_file: {tmp_path}/urls}}")
        return run("resurge", "notify", *options, check=False)

    assert_one_line_error(run("resurge", "notify", check=False), "notify.urls_file")
    url = f"# On call\njson://127.0.0.1:{inbox.port}/secret"
    assert "json (line 2)  not tried" in notify(url).stdout
    done = notify(url, "--test", "--json")
    assert json.loads(done.stdout) == {"routes": [{"name": "json (line 2)", "sent": True}]}
    assert [post["title"] for post in inbox.posts] == ["Resurge: a test"]
    inbox.status = 403
    done = notify(url, "--test")
    assert (done.returncode, "FAILED" in done.stdout, done.stderr) == (1, True, "")
    done = notify("slak://secret")
    assert_one_line_error(done, "line 1")
    assert "secret" not in done.stderr
    (tmp_path / "urls").chmod(0o644)
    assert_one_line_error(notify(url), "chmod 600")
