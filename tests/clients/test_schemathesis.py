import pytest

from tests.api.harness import CHAT, COMPLETIONS, LOGLIKELIHOOD, RESPONSES, Server, tiny_flags


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Small limits, so that the largest valid request is still quick."""
    flags = ["--max_model_len", 96, "--gen_length", 8, "--max_n", 4, "--max_prompts", 4, "--max_items", 4]
    folder = tmp_path_factory.mktemp("server")
    with Server(folder, *tiny_flags(folder, answer_layers=1), *flags) as running:
        yield running


def test_schemathesis_finds_no_server_error(server, run_client, tmp_path):
    def run(*selection):
        return run_client(
            "schemathesis/bin/schemathesis",
            *("run", f"{server.url}/openapi.json", "--max-examples", 100, "--seed", 1, *selection),
            *("--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"),
            *("--suppress-health-check", "all", "--no-color"),
            cwd=tmp_path,
        )

    # The coverage phase walks through every decoding setting, which these routes share with chat.
    sharing = f"^({RESPONSES}|/v1/fim/completions|/infill)$"
    run("--include-path-regex", sharing, "--phases", "examples,fuzzing")
    output = run("--exclude-path-regex", sharing, "--phases", "examples,coverage,fuzzing")
    counts = {name[1:]: count for name, count in server.metrics().items() if name[0] == "acdir_http_responses_total"}
    print(output[-600:], counts, sep="\n")
    assert not [status for _, status in counts if status.startswith("5")] and not server.rows(status="failed")
    # It must have got past validation, or it would have tested little.
    assert min(counts[route, "200"] for route in (CHAT, COMPLETIONS, LOGLIKELIHOOD)) >= 10
    server.wait_idle()
