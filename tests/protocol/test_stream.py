import asyncio

from grpc.aio._call import StreamStreamCall

from protocol import stream
from protocol import worker_pb2 as pb
from protocol.stream import RouterEnd
from protocol.worker_pb2_grpc import add_WorkerServicer_to_server
from tests.support.waiting import eventually
from tests.support.workers import ACCESS, WorkerClient, make_order, random_prompt, worker_spec
from worker.engines.sim.settings import SimSettings

FRAME = pb.Frame(order_ids=range(64), token_ids=range(1000, 1064))


class Flood:
    sent_frames = 0

    async def Connect(self, _requests, context):
        while True:
            await context.write(FRAME)
            self.sent_frames += 1


async def test_few_frames_queue_for_a_router_that_is_behind(monkeypatch):
    read = StreamStreamCall.read

    async def read_slowly(call):
        await asyncio.sleep(0.005)
        return await read(call)

    monkeypatch.setattr(StreamStreamCall, "read", read_slowly)
    flood, unread = Flood(), []
    server, address = ACCESS.create_server("127.0.0.1")
    add_WorkerServicer_to_server(flood, server)
    await server.start()
    run = RouterEnd(address, ACCESS).run(lambda _: unread.append(flood.sent_frames - len(unread)))
    reading = asyncio.create_task(run)
    await eventually(lambda: len(unread) > 150)
    reading.cancel()
    await asyncio.wait([reading])
    await server.stop(None)
    assert 10 < max(unread) < (200 << 10) / FRAME.ByteSize()


async def test_an_order_is_news_at_once_only_to_the_routers_that_did_not_send_it(
    connect, word_model, monkeypatch
):
    server = (await connect(worker_spec(word_model, "decode", sim=SimSettings(step_ms=20)))).server
    monkeypatch.setattr(stream, "HEARTBEAT_S", 1000)
    clients = sender, other = WorkerClient(server), WorkerClient(server)
    await eventually(lambda: all(each.frames for each in clients))
    # Both have been quiet for longer than news is held back.
    monkeypatch.setattr(stream, "COALESCE_S", 0.5)
    await asyncio.sleep(0.5)
    await sender.run(make_order(random_prompt(20), max_tokens=1))
    await eventually(lambda: len(other.frames) > 1)
    assert sender.frames[1].token_ids
    assert other.frames[1].load.active_requests == 1
    for each in clients:
        await each.close()
