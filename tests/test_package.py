import subprocess
import sys


def modules_after(statement):
    script = f"import sys; {statement}; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    return {name.partition(".")[0] for name in output.split()}


def test_importing_the_core_loads_no_heavy_dependency():
    loaded = modules_after("import agentlab")
    assert "trio" in loaded
    heavy = {"anthropic", "httpx", "mcp", "pytest", "rich", "click", "jsonschema", "trio_parallel"}
    assert not loaded & heavy
