import logging

from kvtransfer.meter import TransferMeter

GIB = 1 << 30


def test_the_first_transfer_is_shown_and_only_later_ones_are_judged(caplog):
    caplog.set_level(logging.INFO, "baton")
    now_s = 0
    meter = TransferMeter(lambda: now_s, slow_gb_per_s=5)
    for seconds in (10, 0.01, 0.01, 2, 2):
        meter.record("nixl", GIB, seconds)
    now_s = 61
    meter.record("nixl", GIB, 2)
    assert [each.levelname for each in caplog.records] == ["INFO", "INFO", "WARNING", "WARNING"]
    assert "first KV transfer over nixl" in caplog.messages[0]
    assert "107.37 GB/s" in caplog.messages[1]
    assert "nixl are slow" in caplog.messages[2]
    assert "0.54 GB/s" in caplog.messages[2]
    assert (meter.totals["nixl"].transfers, meter.totals["nixl"].bytes) == (6, 6 * GIB)


def test_small_transfers_are_not_taken_for_a_slow_link(caplog):
    meter = TransferMeter(lambda: 0, slow_gb_per_s=5)
    for _ in range(200):
        meter.record("nixl", 1 << 20, 0.001)
    assert not [each for each in caplog.records if each.levelname == "WARNING"]
