import grpc
import pytest

from protocol.rpc import Access
from protocol.transfer_pb2 import LeaseName
from protocol.transfer_pb2_grpc import TransferStub
from tests.support.workers import WorkerClient, make_order, random_prompt, worker_spec


async def test_a_stream_with_the_wrong_secret_is_refused(connect, word_model):
    worker = await connect(worker_spec(word_model, "decode"))
    stranger = WorkerClient(worker.server, Access("another"))
    with pytest.raises(ConnectionError, match="cluster secret"):
        await stranger.task
    assert not stranger.frames


async def test_a_call_with_no_secret_cannot_end_a_lease(connect, word_model):
    worker = await connect(worker_spec(word_model, "prefill"))
    held = await worker.run(make_order(random_prompt(20), hand_off=True))
    lease = LeaseName(worker_id=worker.server.worker_id, order_id=held.order_id)
    async with Access("").open_channel(worker.server.address) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await TransferStub(channel).Release(lease)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert worker.load.leases == 1
