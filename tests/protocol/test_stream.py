import asyncio

import pytest
from grpc.aio._call import StreamStreamCall

from protocol import worker_pb2 as pb
from protocol.stream import MESSAGE_BYTES, RouterEnd
from protocol.worker_pb2_grpc import add_WorkerServicer_to_server
from tests.support.waiting import eventually
from tests.support.workers import ACCESS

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
    stream = RouterEnd(address, ACCESS).run(
        lambda _: unread.append(flood.sent_frames - len(unread))
    )
    reading = asyncio.create_task(stream)
    await eventually(lambda: len(unread) > 150)
    reading.cancel()
    await asyncio.wait([reading])
    await server.stop(None)
    assert 10 < max(unread) < (200 << 10) / FRAME.ByteSize()


class SlowToGreet:
    heard_before_greeting = heard = None

    async def Connect(self, _requests, context):
        reading = asyncio.create_task(context.read())
        await asyncio.wait([reading], timeout=0.2)
        self.heard_before_greeting = reading.done()
        await context.write(FRAME)
        self.heard = await reading


async def test_commands_wait_for_the_greeting_so_that_none_crosses_a_refusal():
    worker = SlowToGreet()
    server, address = ACCESS.create_server("127.0.0.1")
    add_WorkerServicer_to_server(worker, server)
    await server.start()
    stream = RouterEnd(address, ACCESS)
    stream.send(pb.Command(release=7))
    with pytest.raises(ConnectionError, match="closed the stream"):
        await stream.run(lambda _: None)
    await server.stop(None)
    assert worker.heard_before_greeting is False
    assert [command.release for command in worker.heard.commands] == [7]


class Recording:
    def __init__(self):
        self.messages = []

    async def Connect(self, _requests, context):
        await context.write(FRAME)
        while not (self.messages and self.messages[-1].commands[-1].release):
            self.messages.append(await context.read())


async def test_large_orders_go_in_small_messages_and_a_cancelled_one_goes_empty():
    worker = Recording()
    server, address = ACCESS.create_server("127.0.0.1")
    add_WorkerServicer_to_server(worker, server)
    await server.start()
    stream, grammar = RouterEnd(address, ACCESS), pb.Grammar(regex="a" * 400_000)
    commands = [pb.Command(start=pb.WorkOrder(order_id=n, grammar=grammar)) for n in range(1, 11)]
    commands += [pb.Command(cancel=4), pb.Command(release=7)]
    for command in commands:
        stream.send(command)
    with pytest.raises(ConnectionError, match="closed the stream"):
        await stream.run(lambda _: None)
    await server.stop(None)
    commands[3] = pb.Command(start=pb.WorkOrder(order_id=4))
    assert [command for message in worker.messages for command in message.commands] == commands
    assert max(message.ByteSize() for message in worker.messages) < 2 * MESSAGE_BYTES
