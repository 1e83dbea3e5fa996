"""Input that exceeds a limit is rejected in bounded time and memory."""

import json
import resource
import subprocess
import sys

import pytest
from helpers import SMALL

DEEP_JSON = "[" * 100_000 + "]" * 100_000
EXPONENTIAL_YAML = "task_group_json:\n- &a0 [1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"- &a{level} [{', '.join([f'*a{level - 1}'] * 8)}]\n" for level in range(1, 30)
)
CASES = {
    "aliases": ("", EXPONENTIAL_YAML, "1,000,000 values"),
    "recursive YAML": ("", "task_group_json: &a [*a]", "64 levels"),
    "deep YAML": ("", f"seed: {DEEP_JSON[99_000:101_000]}", "64 levels"),
    "deep JSON": ("--task_group_json=", DEEP_JSON, "64 levels"),
    "layers": ("--ernie_config_path=", SMALL | {"num_hidden_layers": 10**12}, "num_hidden_layers"),
    "width": ("--ernie_config_path=", SMALL | {"hidden_size": 2**20}, "20,000,000,000 parameters"),
    "positions": (
        "--ernie_config_path=",
        SMALL | {"max_position_embeddings": 10**12},
        "parameters",
    ),
    "stages": ("--task_group_json=", [{"task_name": "mlm", "first_stage": 10**12}], "first_stage"),
    "micro-batches": ("", "micro_batches: 1000000000", "micro_batches"),
    "deep record": ("--corpus=", f'{{"text": "a"}}\n{{"text": {DEEP_JSON}}}', "line 2: "),
}


def limit_resources():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (15, 15))


@pytest.mark.parametrize(("flag", "content", "message"), CASES.values(), ids=CASES)
def test_inspect_with_input_over_limit_names_the_limit(flag, content, message, text_file, tmp_path):
    path = tmp_path / "input.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    command = [sys.executable, "-m", "ernie_mt", "inspect", f"{flag}{path}", "--corpus", text_file]
    result = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=limit_resources, cwd=tmp_path
    )
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
