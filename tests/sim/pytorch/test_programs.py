"""What takes a process of its own: the order of imports, sticky faults, threads, exit and the plugin."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

START = "from cudaly import sim\nmachine = sim.start()\nimport torch\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDALY_SIM")

    def run(source, *, prefix=START, command=()):
        (path := tmp_path / "test_program.py").write_text(prefix + textwrap.dedent(source))
        arguments = [sys.executable, *command, str(path)]
        return subprocess.run(arguments, capture_output=True, text=True, timeout=120, cwd=tmp_path, check=False)

    return run


def output(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_the_manual_s_race_is_reported_and_its_fix_holds(run):
    page = (Path(__file__).parents[3] / "docs/how-to/test-pytorch.md").read_text()
    program, fix = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    raced = run(program, prefix="", command=("-m", "cudaly", "sim"))
    assert raced.returncode == 1 and re.findall(r"py(:\d+: \S+)", raced.stderr) == re.findall(r"py(:\d+: \S+)", page)
    fixed = program.replace("wait_stream(side)\n", f"wait_stream(side)\n{fix}")
    assert output(run(fixed, prefix="", command=("-m", "cudaly", "sim"))) == "12.0"


def test_a_torch_that_lacks_a_private_name_says_so_at_its_first_use_of_a_gpu(run):
    hide = "from cudaly.sim._base.imports import after_import\n"
    hide += "after_import('torch.cuda', lambda _: delattr(__import__('torch')._C, '_ForceDispatchKeyGuard'))\n"
    result = run("print(torch.ones(1).item()); torch.ones(1).cuda()", prefix=hide + START)
    assert result.stdout == "1.0\n" and "lacks what cudaly's simulator needs" in result.stderr


def test_the_other_order_says_so(run):
    assert "torch was imported before the simulator started" in run(START, prefix="import torch\n").stderr


def test_with_the_variable_alone_torch_keeps_its_cpu(run, monkeypatch):
    monkeypatch.setenv("CUDALY_SIM", "1")
    result = run(
        "print(cudaly.to_device(torch.ones(2)).to_numpy()); torch.ones(2).cuda()", prefix="import cudaly, torch\n"
    )
    assert result.stdout == "[1. 1.]\n" and "torch was imported before the simulator started" in result.stderr


def test_an_index_out_of_range_is_a_device_side_assert(run):
    result = run("""
        x = torch.ones(3, device="cuda")[torch.tensor([3], device="cuda")]
        print(*machine.problems())
        x.cpu()
    """)
    assert (
        "kernel-fault: index 3 is out of bounds" in result.stdout and "test_program.py:5: aten::index" in result.stdout
    )
    assert "device-side assert" in result.stderr.rpartition("Traceback")[2]


def test_a_race_that_leaves_junk_indices_is_reported_before_their_fault(run):
    result = run("""
        table = torch.ones(4, 2, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            tokens = torch.tensor([1]).pin_memory().cuda(non_blocking=True)
        table.index_select(0, tokens)
        print([problem.kind for problem in machine.problems()])
    """)
    assert output(result) == "['race', 'kernel-fault']"


def test_a_replay_over_freed_memory_is_reported(run):
    result = run("""
        x, graph = torch.ones(1 << 23, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.add_(1)
        del x
        torch.cuda.empty_cache()
        graph.replay()
        print([problem.kind for problem in machine.problems()])
    """)
    assert output(result) == "['use-after-free']"


def test_threads_that_allocate_do_not_deadlock(run):
    result = run("""
        import sys
        from concurrent.futures import ThreadPoolExecutor

        def work(seed):
            with torch.cuda.stream(torch.cuda.Stream()):
                for size in range(1, 30):
                    x = torch.ones(size * 9000).pin_memory().cuda(non_blocking=True).requires_grad_()
                    (x * torch.rand((), device="cuda")).sum().backward()
                    torch.cuda.memory_allocated()
                    torch.cuda.empty_cache()
                return x.sum().item()

        sys.setswitchinterval(1e-5)
        print(set(ThreadPoolExecutor(4).map(work, range(4))), machine.problems())
    """)
    assert output(result) == "{261000.0} []"


def test_naming_a_backward_operator_frees_nothing_of_another_thread(run):
    # If it did, it would wait for torch's allocator while it held up every driver call.
    result = run("""
        import sys, threading, time
        from concurrent.futures import ThreadPoolExecutor

        class Local:
            def __del__(self):
                freed_on.add(threading.get_ident())

        def work(local):
            time.sleep(0)

        def churn():
            while not done.is_set():
                work(Local())
            return {threading.get_ident()}

        freed_on, done, x = set(), threading.Event(), torch.ones(1, device="cuda", requires_grad=True)
        sys.setswitchinterval(1e-5)
        churning = ThreadPoolExecutor().submit(churn)
        for _ in range(300):
            x.sin().cos().backward()
        done.set()
        print(churning.result() == freed_on)
    """)
    assert output(result) == "True"


def test_anything_may_be_alive_at_exit(run):
    result = run("""
        import atexit
        side, graph = torch.cuda.Stream(1), torch.cuda.CUDAGraph()
        pinned, x = torch.ones(4).pin_memory(), torch.ones(4, device="cuda")
        y = pinned.to(1, non_blocking=True)
        y.record_stream(side)
        done = side.record_event()
        with torch.cuda.graph(graph):
            z = torch.rand_like(x)
        atexit.register(lambda: print((x + 1).sum().item()))
    """)
    assert (output(result), result.stderr) == ("8.0", "")


def test_nccl_is_refused_and_gloo_works(run):
    result = run(
        """
        import torch.distributed as dist
        try:
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        except NotImplementedError as error:
            print(error)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())
        model(torch.ones(3, 2, device="cuda")).sum().backward()
        print(model.module.weight.grad.tolist(), machine.problems())
        dist.destroy_process_group()
    """,
        prefix="import os\nos.environ['GLOO_SOCKET_IFNAME'] = 'lo'\n" + START,
    )
    refusal, gradient = output(result).splitlines()
    assert "NCCL does not run" in refusal and gradient == "[[3.0, 3.0]] []"


def test_the_allocator_over_pools_works_too(run, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    assert output(run("print((torch.ones(4, device='cuda') * 2).sum().item(), machine.problems())")) == "8.0 []"


@pytest.mark.parametrize("is_expandable", [False, True])
def test_the_plugin_tells_a_leaked_tensor_from_torchs_caches(run, monkeypatch, is_expandable):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{is_expandable}")
    result = run(
        """
        import torch
        kept = []

        def test_tidy():
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.ones(9).pin_memory().cuda(non_blocking=True)
            x.record_stream(torch.cuda.current_stream())

        def test_leaky():
            kept.append(torch.ones(128, device="cuda"))
    """,
        prefix="",
        command=("-m", "pytest", "--cudaly-sim=2", "-p", "no:cacheprovider"),
    )
    assert "1 failed, 1 passed" in result.stdout and "left behind allocations: 1, nbytes: 512" in result.stdout


def test_compiled_functions_run_and_their_races_are_found(run):
    result = run("""
        @torch.compile
        def step(x):
            y = (x.sin() * 2 + 1).sum(1)
            torch.cuda.synchronize(1)  # the graph breaks here
            return y.softmax(0)

        host = torch.randn(8, 32)
        torch.testing.assert_close(step(x := host.cuda()).cpu(), (host.sin() * 2 + 1).sum(1).softmax(0))
        assert machine.calls["cuLaunchKernel"] + machine.calls["cuLaunchKernelEx"] and not machine.problems()
        with torch.cuda.stream(torch.cuda.Stream()):
            x.zero_()
        step(x)
        print({call.file for call in machine.problems()[0].operations} == {__file__})
    """)
    assert output(result) == "True"
