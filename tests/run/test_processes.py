"""Real processes on loopback, under the launchers that users have."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from reading import outcomes, read, samples
from safetensors.torch import load_file

# It notes each process that ran it, and kills the second one while a file says so.
METHOD = """
import os, pathlib, signal
from cfbench import Passes, method

@method("noting", passes=lambda units: Passes(scores=400))
def noting(item):
    rank = os.environ.get("RANK", "alone")
    with open("calls", "a") as calls:
        calls.write(f"{rank}\\n")
    if rank == "1" and pathlib.Path("doomed").exists() and pathlib.Path("calls").read_text().count("1") > 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return item.rng.random(len(item.units))
"""
COUNTING_THREADS = """
import atexit, pathlib
from cfbench.core.processes import join_process_group

def report(when):
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print(f"has threads {when}:", any("gloo_run" in name for name in names))

atexit.register(report, "at exit")  # registered first, so it runs last
processes = join_process_group()
processes.broadcast(1)
report("while running")
"""


@pytest.fixture
def command(profile):
    Path("noting.py").write_text(METHOD)
    return f"evaluate --task demo --method noting,ig --include-path . --dtype float32 --profile {profile}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(launcher, command, **environment):
    line = [sys.executable, "-m", *launcher.split(), *command.split()]
    return subprocess.Popen(
        line, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(*processes, status=0):
    try:
        said = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert status is None or [process.returncode for process in processes] == [status] * len(processes), "\n".join(said)
    return said


def torchrun(processes, port=None, more=""):
    address = f"--master-addr 127.0.0.1 --master-port {port or free_port()}"
    return f"torch.distributed.run --nproc-per-node {processes} {address} {more} -m cfbench"


def bare(rank, port, command):
    """As a launcher would start it, but with no launcher to end it when another dies."""
    return start("cfbench", command, WORLD_SIZE="2", RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def assert_same_records(first, second):
    for method in ("noting", "ig"):
        assert outcomes(read(first, method)[1]) == outcomes(read(second, method)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_the_groups_threads_end_before_python_shuts_down():
    Path("joining.py").write_text(COUNTING_THREADS)
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for said in finish(*(start("joining", "", RANK=str(rank), **group) for rank in range(2))):
        assert "has threads while running: True" in said and "has threads at exit: False" in said


def test_two_nodes_without_a_shared_disk_give_the_records_of_one_process(cli, command):
    cli(f"{command} --output alone")
    cli("cache clear")
    port = free_port()
    first = start(torchrun(2, port, "--nnodes 2 --node-rank 0"), f"{command} --output three")
    second = start(
        torchrun(1, port, "--nnodes 2 --node-rank 1"), f"{command} --output unused", CFBENCH_CACHE_DIR="other"
    )
    said = finish(first, second)
    assert_same_records("three", "alone")
    calls = Path("calls").read_text().split()
    assert set(calls) == {"alone", "0", "1", "2"} and len(calls) == 2 * 6
    assert said[0].count("Accuracy") == 1 and "Accuracy" not in said[1] and not Path("unused").exists()
    assert len(list(Path("other/trained").glob("*-copy-*/model.safetensors"))) == 2


def test_a_twin_and_blind_baselines_in_two_processes(cli, profile, saved):
    Path("noting.py").write_text(METHOD)  # its cost makes a job of each example, so that both processes get some
    methods = f"noting,lexicon,parent,transfer:model={saved('bert')}"
    command = f"evaluate --task demo+twin --profile {profile} --method {methods} --include-path . --strategy erase"
    finish(start(torchrun(2), f"{command} --output two", CFBENCH_CACHE_DIR="other"))
    assert set(Path("calls").read_text().split()) == {"0", "1"}
    cli(f"{command} --output one")
    for method in ("lexicon", "parent", "transfer*"):
        assert outcomes(read("two", method)[1]) == outcomes(read("one", method)[1])


def test_generated_answers_in_two_processes(cli, profile, saved):
    Path("noting.py").write_text(METHOD)
    command = f"evaluate --task demo_qa --profile {profile} --model {saved('t5')} --method noting,ig --include-path ."
    finish(start(torchrun(2), f"{command} --output two", CFBENCH_CACHE_DIR="other"))
    assert set(Path("calls").read_text().split()) == {"0", "1"}
    cli(f"{command} --output one")
    assert_same_records("one", "two")


def test_training_in_two_processes_makes_the_model_of_one(cli, profile):
    # Five rows part unevenly, and the tiny models have dropout. On a GPU one process draws it in a fused kernel.
    command = (
        f"train editor --task demo --profile {profile} --strategy causal:batch_size=5,cmlm:batch_size=1 --device cpu"
    )
    alone = cli(f"{command} --steps 6").stdout.split()
    launcher = f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {free_port()} -m cfbench"
    finish(start(launcher, f"{command} --steps 6", CFBENCH_CACHE_DIR="together"))
    for folder in map(Path, alone):
        expected = load_file(folder / "model.safetensors")
        for name, found in load_file(Path("together/trained", folder.name, "model.safetensors")).items():
            # A step moves a weight by 1e-4. Adam makes whole steps of the rounding in the keys' idle biases.
            assert name.endswith("bias") or np.quantile((found - expected[name]).abs(), 0.99) < 1e-6, name


def test_generators_donors_early_stopping_and_detection_in_two_processes(cli, profile, saved):
    content = yaml.safe_load(Path(profile).read_text())
    content["generators"]["cmlm"]["training"] = {"steps": 9, "early_stopping": {"every": 1, "patience": 1}}
    Path("own.yaml").write_text(yaml.safe_dump(content))
    command = f"detect --task demo --profile own.yaml --model {saved('bert')} --trees 10 --repeats 1 --limit 80"
    command += " --method ime,lime-lm:generator=cmlm"
    finish(start(torchrun(2), f"{command} --output two"))
    cli("cache clear")
    cli(f"{command} --output one")
    one, two = (json.loads(next(Path(name).rglob("*.json")).read_text())["rows"] for name in ("one", "two"))
    assert one == two and len(one) == 3


def test_a_dead_worker_stops_the_run_and_one_process_carries_on(cli, command):
    command += " --strategy erase"
    Path("doomed").touch()
    port = free_port()
    leader, worker = bare(0, port, f"{command} --output resumed"), bare(1, port, command)
    said, _ = finish(leader, worker, status=None)
    assert (leader.returncode, worker.returncode) == (1, -9), said
    assert "Another process of this run has stopped" in said and "Traceback" not in said
    cli(f"{command} --output resumed")
    assert 0 < Path("calls").read_text().count("alone") < 6
    cli("cache clear")
    cli(f"{command} --output whole")
    assert_same_records("resumed", "whole")


def test_processes_that_would_compute_different_things_are_refused(command):
    port = free_port()
    leader, worker = bare(0, port, command), bare(1, port, f"{command} --seed 1")
    said, _ = finish(leader, worker, status=None)
    assert (leader.returncode, worker.returncode) == (2, 1) and "Process 1 differs from the first in its seed" in said


def test_two_runs_share_a_cache_at_once(command):
    said = finish(*(start("cfbench", f"{command} --output {name}", OMP_NUM_THREADS="1") for name in "ab"))
    assert samples("a") == samples("b")
    assert "".join(said).count("since the cache has none") == 2  # each editor was trained once


@pytest.mark.cuda
@pytest.mark.not_simulated
def test_training_and_evaluating_in_two_processes_on_cuda(command):
    finish(start(torchrun(2), command))
    summary, _ = read("results", "ig")
    assert summary["environment"]["hardware"].items() >= {("device", "cuda"), ("processes", 2)}
    assert summary["failures"] == 0
