"""Drives the daemon from grpcio, with nothing of the project's but its .proto files.

Usage: grpcio_test.py EXPERTD PROTO_DIR PROTOC GRPC_PYTHON_PLUGIN
"""

import importlib
import os
import struct
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

EXPERTD, PROTO_DIR, PROTOC, PLUGIN = sys.argv[1:5]
FOLDER = tempfile.TemporaryDirectory(dir="/tmp")  # Short enough for a socket's path.
subprocess.run(
    [
        PROTOC,
        "--experimental_allow_proto3_optional",
        f"-I{PROTO_DIR}",
        f"--python_out={FOLDER.name}",
        f"--grpc_out={FOLDER.name}",
        f"--plugin=protoc-gen-grpc={PLUGIN}",
        *Path(PROTO_DIR).glob("expertd/v1/*.proto"),
    ],
    check=True,
)
sys.path.insert(0, FOLDER.name)
pb = importlib.import_module("expertd.v1.worker_pb2")
command_pb = importlib.import_module("expertd.v1.command_pb2")
services = importlib.import_module("expertd.v1.worker_pb2_grpc")

TIMEOUT = 60
HEALTH = "/grpc.health.v1.Health/Check"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"

RANKS, HIDDEN, EXPERTS, TOPK, TOKENS = 2, 8, 4, 2, 3
LOCAL_EXPERTS = EXPERTS // RANKS
ROWS = RANKS * TOKENS  # For each expert.
IDS = [[[0, 3], [2, 3], [-1, 1]], [[1, 0], [-1, -1], [3, 0]]]
WEIGHTS = [1.0, 2.0]


def token_row(rank, token):
    """Small whole numbers, so that every product and sum is exact in BF16."""
    return [float(rank * TOKENS + token + value) for value in range(HIDDEN)]


def to_bf16(values):
    return b"".join(struct.pack("<f", value)[2:] for value in values)


def from_bf16(data):
    return [struct.unpack("<f", b"\0\0" + data[at : at + 2])[0] for at in range(0, len(data), 2)]


def text_field(number, text):
    """One short string field in Protobuf's encoding, for services whose .proto is not at hand."""
    return bytes([number << 3 | 2, len(text)]) + text.encode()


class GrpcioTest(unittest.TestCase):
    def connect(self, *flags):
        """Starts a daemon, and returns a channel to it."""
        socket = f"{FOLDER.name}/expertd.sock"
        daemon = subprocess.Popen([EXPERTD, "--socket", socket, "--exit-with-parent", *flags])
        self.addCleanup(lambda: self.assertEqual(daemon.wait(TIMEOUT), 0))
        self.addCleanup(daemon.terminate)
        options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.enable_http_proxy", 0)]
        channel = grpc.insecure_channel(f"unix:{socket}", options)
        self.addCleanup(channel.close)
        grpc.channel_ready_future(channel).result(TIMEOUT)
        return channel

    def run_rank(self, stub, rank, placement):
        join = pb.JoinRequest(
            group=placement, rank=rank, ranks=RANKS, heap_bytes=1 << 20, placement=placement
        )
        session = stub.Join(join, timeout=TIMEOUT).session

        def allocate(size):
            return stub.Allocate(pb.AllocateRequest(session=session, bytes=size)).buffer

        def launch(command, writes, reads):
            command.MergeFrom(command_pb.Command(shape=shape, tokens=TOKENS, handle=handle))
            request = pb.LaunchRequest(
                session=session,
                command=command,
                writes=[pb.Write(buffer=buffer, data=data) for buffer, data in writes],
                reads=[pb.Read(buffer=buffer, bytes=size) for buffer, size in reads],
                wait=True,
            )
            response = stub.Launch(request, timeout=TIMEOUT)
            self.assertFalse(response.HasField("failure"), response.failure)
            return response.reads

        shape = command_pb.Shape(
            layout="LAYOUT_EXPERT", hidden=HIDDEN, experts=EXPERTS, topk=TOPK, max_tokens=TOKENS
        )
        sizes = stub.GetSizes(pb.GetSizesRequest(shape=shape, ranks=RANKS, tokens=TOKENS))
        handle = allocate(sizes.handle_bytes)
        x_bytes, rows_bytes = TOKENS * HIDDEN * 2, LOCAL_EXPERTS * ROWS * HIDDEN * 2
        x, rows, counts = allocate(x_bytes), allocate(rows_bytes), allocate(4 * LOCAL_EXPERTS)
        ids, weights = allocate(4 * TOKENS * TOPK), allocate(4 * TOKENS * TOPK)

        received, counted = launch(
            command_pb.Command(
                operation="OPERATION_DISPATCH", x=x, ids=ids, out=rows, expert_counts=counts
            ),
            writes=[
                (x, b"".join(to_bf16(token_row(rank, token)) for token in range(TOKENS))),
                (ids, b"".join(struct.pack(f"<{TOPK}i", *chosen) for chosen in IDS[rank])),
            ],
            reads=[(rows, rows_bytes), (counts, 4 * LOCAL_EXPERTS)],
        )

        # Expert e multiplies its rows by e + 1.
        outputs = []
        for local, (count,) in enumerate(struct.iter_unpack("<i", counted)):
            expert = rank * LOCAL_EXPERTS + local
            values = from_bf16(received)[local * ROWS * HIDDEN :][: count * HIDDEN]
            wanted = [
                value
                for source in range(RANKS)
                for token in range(TOKENS)
                if expert in IDS[source][token]
                for value in token_row(source, token)
            ]
            self.assertEqual(values, wanted)
            outputs += [value * (expert + 1) for value in values] + [0.0] * (ROWS - count) * HIDDEN

        (combined,) = launch(
            command_pb.Command(operation="OPERATION_COMBINE", x=rows, weights=weights, out=x),
            writes=[(rows, to_bf16(outputs)), (weights, struct.pack("<2f", *WEIGHTS) * TOKENS)],
            reads=[(x, x_bytes)],
        )
        wanted = [
            value
            * sum(w * (e + 1) for e, w in zip(IDS[rank][token], WEIGHTS, strict=True) if e >= 0)
            for token in range(TOKENS)
            for value in token_row(rank, token)
        ]
        self.assertEqual(from_bf16(combined), wanted)
        stub.Leave(pb.LeaveRequest(session=session))

    def test_round_trip(self):
        stub = services.WorkerServiceStub(self.connect("--timeout", "30s"))
        for placement in ("PLACEMENT_INLINE", "PLACEMENT_DAEMON"):
            with self.subTest(placement), ThreadPoolExecutor(RANKS) as pool:
                ranks = [pool.submit(self.run_rank, stub, r, placement) for r in range(RANKS)]
                for rank in ranks:
                    rank.result()

    def test_health(self):
        check = self.connect().unary_unary(HEALTH)
        serving = b"\x08\x01"
        for service in ("", "expertd.v1.WorkerService", "expertd.v1.AdminService"):
            self.assertEqual(check(text_field(1, service), timeout=TIMEOUT), serving)

    def test_reflection(self):
        reflect = self.connect().stream_stream(REFLECTION)
        requests = [text_field(7, "*"), text_field(4, "expertd.v1.WorkerService")]
        listed, described = reflect(iter(requests), timeout=TIMEOUT)
        self.assertIn(b"expertd.v1.AdminService", listed)
        self.assertIn(b"LaunchRequest", described)

    def test_health_and_reflection_need_a_permitted_user(self):
        channel = self.connect("--allow-uid", str(os.geteuid() + 1))
        for method in (HEALTH, REFLECTION):
            with self.assertRaises(grpc.RpcError) as raised:
                channel.unary_unary(method)(b"", timeout=TIMEOUT)
            self.assertEqual(raised.exception.code(), grpc.StatusCode.PERMISSION_DENIED)
            self.assertIn(f"uid {os.geteuid()} ", raised.exception.details())


if __name__ == "__main__":
    with FOLDER:
        unittest.main(argv=sys.argv[:1])
