"""The images' install and start commands. .ci/checks/docker.sh runs this, as root."""

import json
import os
import subprocess

import pytest

from tests.api.harness import CHAT, chat_body, wait_for
from tests.deploy.image import Image

VARIANT = os.environ.get("ACDIR_IMAGE_VARIANT")
pytestmark = [pytest.mark.skipif(not VARIANT, reason=".ci/checks/docker.sh runs it"), pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"), os.environ.get("ACDIR_IMAGE_BASE", "/"))
    try:
        index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple")  # CI does not reach PyTorch's own.
        os.environ["PIP_COMPILE"] = "0"  # It would take longer than all the rest.
        image.build(VARIANT=VARIANT, TORCH_INDEX_URL=index, EXTRAS=os.environ.get("ACDIR_IMAGE_EXTRAS", ""))
        yield image
    finally:
        image.close()


def test_its_user_is_not_root_and_can_write_models_and_compile_for_triton(image):
    script = f"""
        test "$(id -u)" != 0; test ! -w /opt/acdir
        case $HF_HOME in {image.config["VOLUME"]}/*) mkdir -p "$HF_HOME" "$TRITON_CACHE_DIR";; *) exit 1;; esac
        headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
        echo '#include <Python.h>' | gcc -x c -shared -fPIC -I "$headers" -o "$TRITON_CACHE_DIR/launcher.so" -
    """
    subprocess.run(image.command("sh", "-exc", script), check=True)


@pytest.mark.parametrize("variables", [{}, {"ACDIR_API_KEY": ""}], ids=["unset", "empty"])
def test_it_does_not_start_without_a_key(image, variables):
    start = ["unshare", "--net", *image.command(*image.config["ENTRYPOINT"], env=variables)]
    done = subprocess.run(start, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "ACDIR_API_KEY" in done.stderr


def test_it_starts_turns_healthy_answers_and_stops_cleanly(image, tmp_path):
    variables = {"ACDIR_API_KEY": "key", "ACDIR_SERVER_STATS_JSONL": "/stats/rows.jsonl", "OMP_NUM_THREADS": "1"}
    start = image.command(
        *image.config["ENTRYPOINT"], *(["--device", "cpu"] if VARIANT == "gpu" else []), env=variables
    )
    log = tmp_path / "log"
    with log.open("w") as file:  # A network of its own, as in a container, keeps 0.0.0.0 off this machine's.
        own_network = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "-"]
        server = subprocess.Popen([*own_network, *start], stdout=file, stderr=file)

    def beside(*words):
        command = ["nsenter", "--net", "--target", str(server.pid), *image.command(*words)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    try:
        wait_for(lambda: "is ready" in log.read_text() or server.poll() is not None, 180)
        assert server.poll() is None, log.read_text()
        assert json.loads(beside(*image.config["HEALTHCHECK"])) == {"status": "ok"}
        url = f"http://127.0.0.1:{image.config['EXPOSE']}"
        reply = beside("curl", "-fsS", "-H", "authorization: Bearer key", "-d", json.dumps(chat_body()), url + CHAT)
        assert "42" in json.loads(reply)["choices"][0]["message"]["content"]
        assert "ACDiR playground" in beside("curl", "-fsS", url)
    finally:
        server.terminate()
        status = server.wait(30)
    assert status == 0 and json.loads((image.files / "stats" / "rows.jsonl").read_text())["status"] == "ok"
