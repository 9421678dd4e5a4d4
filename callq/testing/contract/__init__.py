"""What users may count on from any backend. A test skips only for an ability it does not claim."""

from callq.testing.contract.batches import Batches
from callq.testing.contract.composing import Composing
from callq.testing.contract.faults import Faults
from callq.testing.contract.keys import Keys
from callq.testing.contract.resources import Resources
from callq.testing.contract.scheduling import Scheduling
from callq.testing.contract.serving import Serving
from callq.testing.contract.state import State
from callq.testing.contract.stopping import Stopping
from callq.testing.contract.streams import Streams
from callq.testing.contract.values import Values


class BackendContract(
    Values,
    Scheduling,
    State,
    Faults,
    Stopping,
    Streams,
    Resources,
    Batches,
    Serving,
    Composing,
    Keys,
):
    """Subclass as `TestMine`, and set `backend` to a name or override the `new_backend` fixture.

    Workers must be able to see pytest's temporary folder.
    """
