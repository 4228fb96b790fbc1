"""What one rank does for workloads.py, which calls these methods on all ranks of a library at once."""

import dataclasses
import gc
import time
from collections.abc import Callable
from functools import partial

import torch
import torch._dynamo  # An optimizer imports it. Here all ranks of both libraries do so side by side.
import torch.distributed as dist
from model import AllReduce, Layer, Shape, Transformer, alone, rotary
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.profiler import ProfilerActivity, profile

DECODED = Shape(layers=16, width=4096, hidden=14336, heads=32, context=1024)  # half the layers of Llama 3 8B
TRAINED = Shape(layers=8, width=2048, hidden=8192, heads=32, context=2048)  # half those of Llama 3.2 1B
TOY = Shape(layers=2, width=64, hidden=128, heads=16, context=8, vocabulary=100)

Step = Callable[[], object]


class Rank:
    def __init__(self, rank: int, size: int, gpu: bool) -> None:
        self.rank, self.size, self.gpu = rank, size, gpu
        self.device = torch.device("cuda", rank % torch.cuda.device_count()) if gpu else torch.device("cpu")
        self.steps: dict[str, Step] = {}
        self.results: list[torch.Tensor] = []
        self.held: list[object] = []
        if gpu:
            torch.cuda.set_device(self.device)
            torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles for seconds; FlashAttention is ready.
        torch.ones(1, device=self.device).item()
        gc.freeze()  # Collections then pass over PyTorch's own objects, and are quick.

    def wait(self) -> None:
        if self.gpu:
            torch.cuda.synchronize()

    def memory(self) -> tuple[float, float]:
        """This rank's share of the bytes that the driver has given out on its GPU, and those in PyTorch's pool."""
        if not self.gpu:
            return 0, 0
        free, total = torch.cuda.mem_get_info()
        sharing = len(range(self.device.index, self.size, torch.cuda.device_count()))
        return (total - free) / sharing, torch.cuda.memory_reserved()

    def join(self, store: str) -> None:
        backend, device = ("nccl", self.device) if self.gpu else ("gloo", None)
        place = {"rank": self.rank, "world_size": self.size, "device_id": device}
        dist.init_process_group(backend, store=dist.FileStore(store, self.size), **place)
        self.groups = {self.size: dist.group.WORLD}

    def prepare_training(self, context: int) -> None:
        shape = dataclasses.replace(TRAINED, context=context) if self.gpu else TOY
        torch.manual_seed(0)
        with self.device:
            model = Transformer(shape)
            torch.manual_seed(1 + self.rank)
            tokens = torch.randint(shape.vocabulary, (1, shape.context + 1))
        mesh = init_device_mesh(self.device.type, (self.size,))
        precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        for module in [*model.layers, model]:
            fully_shard(module, mesh=mesh, mp_policy=precision)
        optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)

        def step() -> None:
            loss = model(tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            self.results.append(loss.detach())
            loss.item()  # As a loop that logs it. A host that ran ahead would also make the pool's size a race.

        self.steps = {"step": step}
        self.collect()  # The model before it was sharded.
        step()

    def prepare_decoding(self, ranks: int, batch: int) -> None:
        if ranks not in self.groups:
            self.groups[ranks] = dist.new_group(list(range(ranks)))
        if self.rank >= ranks:
            return
        shape = DECODED if self.gpu else TOY
        with self.device:
            torch.manual_seed(0)
            tokens, position = torch.randn(batch, 1, shape.width).bfloat16(), rotary(shape)[:, -1:]
            torch.manual_seed(1 + self.rank)
            layers = [Layer(shape, ranks).bfloat16().requires_grad_(False) for _ in range(shape.layers)]
            cache = (2, batch, shape.shared_heads // ranks, shape.context, shape.width // shape.heads)
            caches = [torch.randn(cache, dtype=torch.bfloat16) for _ in layers]
        output, unsummed, zeros = (torch.zeros_like(tokens) for _ in range(3))
        all_reduce: AllReduce = partial(dist.all_reduce, group=self.groups[ranks])

        def decode(add: AllReduce, into: torch.Tensor) -> None:
            x = tokens
            for layer, past in zip(layers, caches, strict=True):
                x = layer(x, position, past, add)
            into.copy_(x)

        self.steps = {
            "step": self.captured(lambda: decode(all_reduce, output)),
            "without": self.captured(lambda: decode(alone, unsummed)),
            "only": self.captured(lambda: [all_reduce(zeros) for _ in range(2 * shape.layers)]),
        }
        self.results = [output.zero_()]  # What is compared must come from a replay.

    def captured(self, step: Step) -> Step:
        if not self.gpu:
            return step
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self.wait()
        with torch.cuda.stream(stream):
            step()  # Libraries load their kernels and connect on first use, which a capture forbids.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
        self.held.append(step)  # A graph does not keep its tensors alive.
        replay: Step = graph.replay
        return replay

    def time(self, name: str, count: int) -> float:
        """The seconds of a step, after one that brings the ranks into line."""
        if not self.steps:
            return 0
        self.steps[name]()
        self.wait()
        start = time.perf_counter()
        for _ in range(count):
            self.steps[name]()
        self.wait()
        return (time.perf_counter() - start) / count

    def gaps(self, count: int) -> list[float]:
        """For each all-reduce of so many steps, the microseconds from the kernel before it to the one after it."""
        if not self.steps or not self.gpu:
            return []
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            self.time("step", count)
        events = [it for it in recorded.events() if it.device_type == torch.autograd.DeviceType.CUDA]
        events.sort(key=lambda it: it.time_range.end)
        ours = [at for at, it in enumerate(events) if it.name.startswith(("farside_b", "farside_e", "ncclDev", "rccl"))]
        # The first step waits for the other ranks' profilers.
        timed = ours[len(ours) // (count + 1) :]
        return [events[at + 1].time_range.start - events[at - 1].time_range.end for at in timed]

    def finish(self) -> list[float]:
        """Frees the workload, and gives its losses or its output."""
        values = [value for result in self.results for value in result.float().flatten().tolist()]
        self.steps, self.results, self.held = {}, [], []
        self.collect()
        return values

    def collect(self) -> None:
        self.wait()
        gc.collect()
        torch.cuda.empty_cache()

    def leave(self) -> None:
        dist.destroy_process_group()
