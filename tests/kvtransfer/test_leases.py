from kvtransfer.leases import LeaseTable


def test_a_lease_ends_once_by_release_or_by_its_timer():
    now_s, ended = 0, []
    leases = LeaseTable(lambda: now_s, duration_s=10)
    leases.grant(1, [], lambda: ended.append(1))
    now_s = 4
    leases.grant(2, [], lambda: ended.append(2))
    assert leases.expire() == 6
    now_s = 10
    assert leases.expire() == 4
    assert ended == [1]
    assert (leases.release(1), leases.release(2), leases.release(2)) == (False, True, False)
    assert ended == [1, 2]
    assert (len(leases), leases.expire()) == (0, 10)
