from protocol.model import load_tokenizer
from protocol.worker_pb2 import Sampling
from tests.support.smollm import smollm_folder
from worker.engines.paged.runner import Chunk
from worker.engines.sim.model import SimModel
from worker.engines.sim.words import word_tokens


def test_a_token_depends_on_every_block_and_on_their_order():
    model = SimModel(total_blocks=5, block_tokens=2, words=range(1 << 20))
    model.run([Chunk([1, 2, 3, 4], 0, [0, 1], None), Chunk([9, 9], 0, [4], None)])

    def draw(blocks):
        return model.run([Chunk([5], 4, blocks, Sampling())])[0]

    assert draw([0, 1, 2]) == draw([0, 1, 3])
    assert len({draw(blocks) for blocks in ([0, 1, 2], [1, 0, 2], [4, 1, 2], [0, 4, 2])}) == 4


def test_its_tokens_decode_to_ordinary_words():
    tokens = word_tokens(smollm_folder())
    words = load_tokenizer(smollm_folder()).decode(tokens).split()
    assert len(words) == len(tokens) > 100
    assert {"river", "house"} <= set(words)
