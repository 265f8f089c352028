"""The runtime, the kernels and NVML, in one process."""

import ctypes
import os
import signal

import pytest
import torch
from emulator.checks.ranks import in_background, is_blocked, on_ranks, ones, wait_until

NOT_READY = 600  # cudaErrorNotReady
RELAXED_CAPTURE = 2  # cudaStreamCaptureModeRelaxed
semaphore = ctypes.create_string_buffer(32)  # it must outlive a check that never releases the stream


def hold_stream():
    """Keeps the current stream busy until the returned function is called."""
    libraries = ctypes.CDLL(None)
    libraries.sem_init(semaphore, 0, 0)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    assert libraries.cudaLaunchHostFunc(stream, libraries.sem_wait, semaphore) == 0
    return lambda: libraries.sem_post(semaphore)


def recorded_event():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@on_ranks(1)
def test_the_host_runs_ahead(rank):
    release = hold_stream()
    total = (ones(2, 2) @ ones(2, 2)).sum()
    assert not torch.cuda.current_stream().query()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ones(2, 3) @ ones(2, 3)
    with pytest.raises(RuntimeError, match="same device"):
        ones(2) + torch.ones(2)
    release()
    assert total.item() == 8


@on_ranks(1)
def test_a_bad_index_spoils_the_context(rank):
    with pytest.raises(RuntimeError, match="device-side assert"):
        ones(2)[torch.tensor([9], device="cuda")].item()
    with pytest.raises(RuntimeError, match="device-side assert"):
        ones(1)


@on_ranks(1)
def test_cuda_is_unusable_after_a_fork(rank):
    ones(1)
    if (child := os.fork()) == 0:
        os._exit(ctypes.CDLL(None).cudaSetDevice(0))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3  # cudaErrorInitializationError


@on_ranks(1)
def test_the_host_faults_on_a_device_address(rank):
    address = ones(1).data_ptr()
    if (child := os.fork()) == 0:
        ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE, so that it leaves no core file
        os._exit(ctypes.c_ubyte.from_address(address).value)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@on_ranks(1)
def test_queries_do_not_block_by_default(rank):
    hold_stream()
    event = recorded_event()
    assert is_blocked(in_background(torch.cuda.synchronize))
    assert not event.query() and not torch.cuda.current_stream().query()


@pytest.mark.parametrize("awaited", ["device", "stream", "event", "item"])
@on_ranks(1, GPU_EMULATOR_BLOCKING_QUERIES="1")
def test_queries_block_while_another_thread_synchronises(rank, awaited):
    runtime, finished = ctypes.CDLL(None), recorded_event()  # torch's own queries would block with the GIL
    release, stream = hold_stream(), torch.cuda.current_stream()
    tensor, event = ones(1), recorded_event()  # the event comes last, so the stream is idle once it completes
    assert runtime.cudaEventQuery(event) == NOT_READY
    waits = {"device": torch.cuda.synchronize, "stream": stream.synchronize, "event": event.synchronize}
    in_background(waits.get(awaited, tensor.item))
    wait_until(lambda: is_blocked(in_background(runtime.cudaEventQuery, finished)))
    queries = [in_background(runtime.cudaEventQuery, event), in_background(runtime.cudaStreamQuery, None)]
    assert all(is_blocked(query, 0.1) for query in queries)
    release()
    assert [query.result() for query in queries] == [0, 0]


@on_ranks(1)
def test_the_runtime_answers_through_ctypes(rank):
    runtime, milliseconds = ctypes.CDLL(None), ctypes.c_float()
    assert runtime.cudaSetDevice(9) == runtime.cudaGetLastError() != 0
    assert runtime.cudaSetDevice(1) == runtime.cudaGetLastError() == 0
    start = recorded_event()
    torch.cuda._sleep(20_000_000)
    (end := recorded_event()).synchronize()
    assert runtime.cudaEventElapsedTime(ctypes.byref(milliseconds), start, end) == 0
    assert milliseconds.value >= 20 and end.device.index == 1


@pytest.mark.parametrize("relaxed", [False, True])
@on_ranks(1)
def test_a_query_from_another_thread_spoils_a_capture_unless_relaxed(rank, relaxed):
    runtime, event, tensor = ctypes.CDLL(None), recorded_event(), ones(1)

    def query():
        if relaxed:
            runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(RELAXED_CAPTURE)))
        return runtime.cudaEventQuery(event)

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            tensor.add_(1)
            in_background(query).result()

    if relaxed:
        capture()
    else:
        with pytest.raises(RuntimeError, match="during capture"):
            capture()
