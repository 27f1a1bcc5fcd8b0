import threading
import time

import pytest
from huggingface_hub import constants
from loopback_hub import Handler, Hub

from smallforge import InputError
from smallforge.system.downloads import fetch_optional


class Failing(Handler):
    def do_HEAD(self):
        return self.answer({}, self.server.fault) if self.server.fault else super().do_GET()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    server.RequestHandlerClass, server.files["there.jinja"] = Failing, b"template"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    for name, value in {
        "HUGGINGFACE_CO_URL_TEMPLATE": address,
        "ENDPOINT": server.url,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the client waits between its tries
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("status", [429, 503])
def test_an_outage_is_not_read_as_a_missing_file(hub, status):
    hub.fault = status
    with pytest.raises(InputError, match=r"did not say whether me/run has a there\.jinja"):
        fetch_optional("me/run", "there.jinja")


def test_what_the_hub_once_said_holds_through_an_outage(hub):
    for hub.fault in (None, 503):
        assert fetch_optional("me/run", "there.jinja").read_bytes() == b"template"
        assert fetch_optional("me/run", "absent.jinja") is None


def test_a_mirrors_plain_404_means_that_there_is_no_such_file(hub):
    hub.fault = 404
    assert fetch_optional("me/run", "absent.jinja") is None


def test_offline_the_cache_is_all_and_the_user_is_told(hub, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_optional("me/run", "there.jinja") is None
    assert "taken to have no there.jinja" in capsys.readouterr().err
