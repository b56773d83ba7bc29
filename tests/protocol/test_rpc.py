import asyncio
import random
import subprocess

import grpc
import pytest

from cluster.config.blueprint import ROLES
from protocol import worker_pb2 as pb
from protocol.errors import SetupError
from protocol.rpc import Access, TlsSettings
from protocol.transfer_pb2 import LeaseName
from protocol.transfer_pb2_grpc import TransferStub
from tests.support.workers import (
    ACCESS,
    WorkerClient,
    hand_off,
    make_order,
    random_prompt,
    worker_spec,
)
from worker.server import WorkerServer


async def test_a_stream_with_the_wrong_secret_is_refused(connect, word_model):
    worker = await connect(worker_spec(word_model, "decode"))
    stranger = WorkerClient(worker.server, Access("another"))
    with pytest.raises(ConnectionError, match="cluster secret"):
        await stranger.task
    assert not stranger.frames


async def test_a_call_with_no_secret_cannot_end_a_lease(connect, word_model):
    worker = await connect(worker_spec(word_model, "prefill"))
    held = await worker.run(make_order(random_prompt(20), prefill_only=True))
    lease = LeaseName(worker_id=worker.server.worker_id, order_id=held.order_id)
    # The blocking client: the asyncio one loses the status when its write crosses the refusal.
    with (
        grpc.insecure_channel(worker.server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        await asyncio.to_thread(next, TransferStub(channel).Release(iter([lease])))
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert worker.load.leases == 1


def mutated(rng, message):
    data = bytearray(message.SerializeToString())
    for _ in range(rng.randint(1, 4)):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return bytes(data)


async def test_garbage_on_the_port_harms_no_stream(connect, word_model):
    worker = await connect(worker_spec(word_model, "decode", transfer={"timeout_s": 1}))
    expected = (await worker.run(make_order([5], max_tokens=500))).tokens
    running = asyncio.create_task(worker.run(make_order([5], max_tokens=500)))
    rng = random.Random(0)
    host, _, port = worker.server.address.rpartition(":")
    for start in (b"", b"GET / HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"):
        _, writer = await asyncio.open_connection(host, port)
        writer.write(start + rng.randbytes(5000))
        writer.close()
    order = make_order(random_prompt(20), temperature=1, top_k=5, stop_token_ids=[3])
    order.due_in_ms, order.awaits_kv = 5, True
    kv_ready = pb.KvReady(order_id=order.order_id, token_id=5)
    commands = pb.Commands(commands=[{"start": order}, {"kv_ready": kv_ready}])
    async with ACCESS.open_channel(worker.server.address) as channel:
        for _ in range(150):
            call = channel.stream_stream("/baton.v1.Worker/Connect")(metadata=ACCESS.metadata)
            await call.write(mutated(rng, commands))
            await call.read()
            await asyncio.sleep(0.003)
            call.cancel()
        for method in ("Pair", "Lend", "Release", "Renew", "Nothing") * 10:
            call = channel.unary_unary(f"/baton.v1.Transfer/{method}")
            await asyncio.gather(
                call(rng.randbytes(rng.randrange(12)), metadata=ACCESS.metadata),
                return_exceptions=True,
            )
    assert (await running).tokens == expected
    await worker.wait_until_idle()
    worker.server.engine.check_health()


def make_certificate(folder):
    folder.mkdir()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -days 1"
    names = "-subj /CN=baton -addext subjectAltName=DNS:baton"
    subprocess.run(f"{command} {names}".split(), cwd=folder, check=True, capture_output=True)
    return TlsSettings(f"{folder}/cert.pem", f"{folder}/key.pem", f"{folder}/cert.pem")


async def test_with_tls_a_hand_off_works_and_the_secret_alone_is_not_enough(tmp_path, word_model):
    ours, other = make_certificate(tmp_path / "ours"), make_certificate(tmp_path / "other")
    access = Access("secret", ours)
    servers = [
        WorkerServer(
            worker_spec(word_model, role, transfer={"transport": "grpc"}),
            ROLES[role],
            "127.0.0.1",
            access,
        )
        for role in ROLES
    ]
    for server in servers:
        await server.start()
    clients = [WorkerClient(server, access) for server in servers]
    _, rest = await hand_off(*clients, random_prompt(40))
    assert rest.starts[0].transferred_tokens == 40
    unknown_to_us = TlsSettings(other.cert_file, other.key_file, ours.ca_file)
    for stranger in (Access("secret"), Access("secret", unknown_to_us), Access("wrong", ours)):
        with pytest.raises(ConnectionError):
            await WorkerClient(servers[0], stranger).task
    for each in (*clients, *servers):
        await each.close()
    with pytest.raises(SetupError, match="key_file are unusable"):
        Access("secret", TlsSettings(ours.cert_file, other.key_file, ours.ca_file))
    with pytest.raises(SetupError, match="ca_file absent"):
        Access("secret", TlsSettings(ours.cert_file, ours.key_file, "absent"))
