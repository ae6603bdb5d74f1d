"""The loader and the launcher: on a fake driver that reports each call, and on a real GPU."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from flashinfer_moe import jit

CLUSTER_DIMENSION, DEPENDENT_LAUNCH, MAX_DYNAMIC_SHARED_BYTES = 4, 6, 8

LOAD = """
import struct, threading
from host.jit import driver
module = spec().build_and_load()
params = struct.pack("ii", 0, -5)
"""


def driver_calls(outcome):
    assert outcome.status == 0, outcome.stderr
    return [json.loads(line) for line in outcome.stdout.splitlines()]


def test_launch_reaches_the_driver_unchanged(sandbox, fake_driver):
    code = """
kernel = module.kernel("fill", 1, shared_bytes=200_000)
kernel.launch(2**31 - 2, 384, 2**47, params, cluster=2)
with driver.current(driver.primary_context(1)):
    kernel.launch(3, 32, 0, params, dependent=False)
"""
    common = {"device": 1, "shared": 200_000, "params": [0, -5]}
    attributes = [[CLUSTER_DIMENSION, 2, 1, 1], [DEPENDENT_LAUNCH, 1, 0, 0]]
    first = {"grid": [2**31 - 2, 1, 1], "block": [384, 1, 1], "stream": 2**47}
    second = {"grid": [3, 1, 1], "block": [32, 1, 1], "stream": 0}
    assert driver_calls(sandbox.run(LOAD + code, **fake_driver)) == [
        {"load": 1},
        {"attribute": MAX_DYNAMIC_SHARED_BYTES, "value": 200_000},
        common | first | {"attributes": attributes},
        common | second | {"attributes": []},
    ]


def test_each_device_loads_once_and_the_shared_limit_only_rises(sandbox, fake_driver):
    code = """
for device, shared_bytes in [(0, 0), (0, 900), (0, 100), (1, 100)]:
    spec().build_and_load().kernel("fill", device, shared_bytes)
"""
    calls = driver_calls(sandbox.run(LOAD + code, **fake_driver))
    assert [call.get("load", call.get("value")) for call in calls] == [0, 900, 1, 100]


def test_launch_on_another_device_keeps_the_current_context(sandbox, fake_driver):
    code = """
with driver.current(driver.primary_context(0)):
    module.kernel("fill", 1).launch(1, 32, 0, params)
    assert int(jit.check(driver.api().cuCtxGetCurrent())) == int(driver.primary_context(0))
"""
    assert driver_calls(sandbox.run(LOAD + code, **fake_driver))[-1]["device"] == 1


def test_threads_do_not_mix_their_launches(sandbox, fake_driver):
    code = """
sys.setswitchinterval(1e-6)
kernel = module.kernel("fill", 0)
def launch(n):
    for _ in range(200):
        kernel.launch(n, 32, n, struct.pack("ii", n, n))
threads = [threading.Thread(target=launch, args=(n,)) for n in range(1, 5)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
"""
    launches = driver_calls(sandbox.run(LOAD + code, **fake_driver))[1:]
    assert len(launches) == 800
    assert all(call["params"] == [call["stream"], call["grid"][0]] for call in launches)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("module.kernel('nope', 0)", "CudaError: cannot load kernel nope of fill on cuda:0"),
        ("module.kernel('fill', 2)", "CudaError: CUDA_ERROR_INVALID_DEVICE"),
        ("module.kernel('fill', 0).launch(1, 2048, 0, params)", "1 blocks of 2048 threads"),
    ],
)
def test_driver_errors_are_raised(sandbox, fake_driver, code, message):
    assert message in sandbox.run(LOAD + code, **fake_driver).error


CLUSTER_KERNEL = """
struct Params { int* out; int add; };
extern "C" __global__ void ranks(Params params) {
  extern __shared__ int shared[];
  asm volatile("griddepcontrol.wait;" ::: "memory");
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  volatile int* far = shared + 20000;
  *far = rank + params.add;
  params.out[blockIdx.x] += *far;
}
"""


@pytest.mark.gpu
def test_launch_on_the_gpu_eagerly_from_a_new_thread_and_in_a_graph():
    if (capability := torch.cuda.get_device_capability(0)) < (9, 0):
        pytest.skip("needs clusters and dependent launch")
    source = jit.GeneratedSource("ranks.cu", CLUSTER_KERNEL)
    spec = jit.gen_jit_spec("ranks", [source], arch=jit.parse_arch(capability))
    kernel = spec.build_and_load().kernel("ranks", 0, shared_bytes=90_000)
    out = torch.zeros(4, dtype=torch.int32, device="cuda:0")

    def launch(add, stream):
        kernel.launch(4, 1, stream, struct.pack("Pi4x", out.data_ptr(), add), cluster=2)

    launch(10, 0)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(launch, 100, 0).result()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch(1000, torch.cuda.current_stream().cuda_stream)
    graph.replay()
    graph.replay()
    assert out.tolist() == [2110, 2114, 2110, 2114]
