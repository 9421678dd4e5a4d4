import operator
import threading

from support import wait_until

from callq.pool.claim import Claim


def test_a_failed_write_does_not_overtake_an_earlier_one():
    """The first write is a start token, whose absence would blame the task for a dead worker."""
    has_begun, has_failed, landed = threading.Event(), threading.Event(), []

    def slow():
        has_begun.set()
        wait_until(has_failed.is_set)
        landed.append("token")

    def broken():
        has_failed.set()
        raise BrokenPipeError

    class Writes(Claim):
        steps = 2

        def writes_for(self, request):
            return map(operator.call, (slow, broken))

    claim = Writes(lambda: None)
    (caller := threading.Thread(target=claim.take, args=["task"])).start()
    has_begun.wait()
    assert (claim.end(), claim.finish(), landed) == ("task", False, ["token"])
    caller.join()
