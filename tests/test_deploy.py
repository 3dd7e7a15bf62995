"""The files in deploy/ fit the program and each other. `make lint-deploy` checks their syntax."""

import importlib.metadata
import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from optimum_gen_hpu.cli.main import make_parser
from optimum_gen_hpu.cli.serve import KEY_VARIABLE
from optimum_gen_hpu.server.front import listen
from tests.server.support import Client

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text("utf-8")


def pod(name):
    documents = yaml.safe_load_all((ROOT / f"deploy/kubernetes/{name}.yaml").read_text("utf-8"))
    (deployment,) = [document for document in documents if document["kind"] == "Deployment"]
    return deployment["spec"]["template"]


SERVER_POD, ROUTER_POD = pod("server"), pod("router")
(SERVER,), (ROUTER,) = SERVER_POD["spec"]["containers"], ROUTER_POD["spec"]["containers"]


def parsed(words):
    command, *flags = words
    return make_parser(command).parse_args(flags)


def test_the_pod_fits_its_command_line():
    args = parsed(SERVER["args"])
    assert (args.host, args.device) == ("0.0.0.0", "hpu")
    assert SERVER["ports"] == [{"name": "http", "containerPort": args.port}]
    assert KEY_VARIABLE in [variable["name"] for variable in SERVER["env"]]
    mounts = {mount["mountPath"] for mount in SERVER["volumeMounts"]}
    kept = re.findall(r"(?:HF_HOME|HABANA_LOGS)=(\S+)", DOCKERFILE)
    assert len(kept) == 2
    assert {*kept, str(Path(args.recipe_cache).parent)} <= mounts
    _, pause = SERVER["lifecycle"]["preStop"]["exec"]["command"]
    assert int(pause) + args.drain_timeout < SERVER_POD["spec"]["terminationGracePeriodSeconds"]


def test_a_loading_server_is_neither_restarted_nor_sent_requests():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = Client(listener.getsockname()[1])
        front = listen(listener, emulated=True, api_key="secret", allowed_origins=())
        try:
            probes = (SERVER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness"))
            assert [client.call(probe["path"], key=None)[0] for probe in probes] == [200, 200, 503]
        finally:
            front.give_up()


def test_the_router_looks_for_the_servers_with_the_manuals_flags():
    flags = dict(word.partition("=")[::2] for word in ROUTER["args"])
    label, value = flags["--selector"].split("=")
    assert SERVER_POD["metadata"]["labels"][label] == value
    assert int(flags["--service-discovery-port"]) == parsed(SERVER["args"]).port
    page = (ROOT / "docs/several-cards.md").read_text("utf-8")
    example = re.search("sglang_router.launch_router ([^`]+)", page)[1]
    assert set(re.findall(r"--[\w-]+", example)) - flags.keys() == {"--worker-urls", "--prometheus-host"}


def test_the_images_command_lines_parse():
    (program,) = json.loads(re.search("^ENTRYPOINT (.+)", DOCKERFILE, re.MULTILINE)[1])
    assert importlib.metadata.entry_points(group="console_scripts", name=program)
    page = (ROOT / "docs/operations.md").read_text("utf-8")
    example = re.search(rf"{SERVER['image']} (serve .+)", page.replace("\\\n", ""))[1]
    assert parsed(shlex.split(example)).host == "0.0.0.0"


def test_the_image_copies_what_exists():
    copied = [
        name for line in re.findall("^COPY (.+)", DOCKERFILE, re.MULTILINE) for name in line.split()[:-1]
    ]
    assert "setup.cfg" in copied
    assert [name for name in copied if not (ROOT / name).exists()] == []


@pytest.mark.emulator
def test_a_base_image_without_intels_bridge_gets_no_other_torch(tmp_path):
    script, folder, *flags = re.search("^RUN python3 (.+)", DOCKERFILE, re.MULTILINE)[1].split()
    result = subprocess.run([sys.executable, ROOT / script, tmp_path / folder, *flags], capture_output=True)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert b"no habana_frameworks" in result.stderr
