import collections
import datetime
import enum
import io
import re
import sys
import uuid
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from zoneinfo import ZoneInfo

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import callq
from callq.jobs import PayloadError, payloads, sizes
from callq.jobs.operations import Add


@pytest.fixture
def uri(tmp_path):
    return str(tmp_path / "jobs.db")


@pytest.fixture
def round_trip(queue):
    def send(value):
        queue.add_job(value)
        with queue.pop() as job:
            return job

    return send


keys = st.sampled_from(["ztype", "_greedy", "b", "image", 1, None, b"k"]) | st.text(max_size=3)
scalars = keys | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False)
data = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)
)


@pytest.mark.slow
@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(data, st.dictionaries(keys, data, max_size=3))
def test_plain_data_comes_back_unchanged_even_if_it_looks_like_zakus(value, entries):
    assert payloads.decode(payloads.encode(value)) == value
    # A tuple sends the value down the path that arrays take.
    assert payloads.decode(payloads.encode(entries | {"t": ()})) == entries | {"t": []}


def test_a_dict_in_the_shape_of_an_array_stays_a_dict(round_trip):
    lookalike = {"ztype": "numpy.ndarray", "b": b"\0", "dtype": "uint8", "shape": [1]}
    back = round_trip({"fake": lookalike, "deep": [lookalike], "real": np.zeros(1)})
    assert (back["fake"], back["deep"], type(back["real"])) == (lookalike, [lookalike], np.ndarray)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype="int16").reshape(2, 3).T,
        np.arange(6, dtype=">i4")[::2],
        np.array(1.5, dtype="float16"),
        np.zeros((0, 3), dtype=bool),
        np.array(["a", "bé"]),
        np.array(["2026-01-01"], dtype="datetime64[ms]"),
    ],
    ids=lambda array: str(array.dtype),
)
def test_arrays_keep_their_type_and_shape_at_any_depth(round_trip, array):
    back = round_trip({"top": array, "deep": [{"er": (array,)}]})
    for copy in (back["top"], back["deep"][0]["er"][0], round_trip(array)):
        np.testing.assert_array_equal(copy, array, strict=True)
        assert copy.flags.writeable


@pytest.mark.parametrize(
    "value",
    [
        datetime.datetime(2026, 3, 1, 12, 30, 15, 7),
        datetime.datetime.min,
        datetime.datetime.max.replace(tzinfo=datetime.UTC),
        datetime.datetime(2026, 3, 1, tzinfo=datetime.timezone(-datetime.timedelta(hours=3.5))),
        datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        datetime.date(2026, 3, 1),
        datetime.time(23, 59, tzinfo=ZoneInfo("Asia/Tokyo")),
        datetime.timedelta(microseconds=-1),
        datetime.timedelta.max,
        Path("/data/é \udcff.png"),
        PurePosixPath("a/b"),
        PureWindowsPath("C:/a"),
        uuid.UUID(int=2**127 + 1),
        Decimal("1.10000000000000000000000000000000000"),
        Decimal("-Infinity"),
    ],
    ids=ascii,
)
def test_dates_paths_uuids_and_decimals_come_back_exactly_wherever_they_are(round_trip, value):
    for sent in (value, {"top": value, "deep": [{value: [value]}]}):
        assert repr(round_trip(sent)) == repr(sent)


def test_numpy_scalars_and_dict_subclasses_become_plain(round_trip):
    value = collections.OrderedDict(loss=np.float32(0.5), step=np.int64(3), ok=np.True_)
    assert repr(round_trip(value)) == "{'loss': 0.5, 'step': 3, 'ok': True}"


@pytest.mark.slow
def test_tensors_keep_their_dtype(round_trip):
    torch = pytest.importorskip("torch")
    dtypes = [torch.int64, torch.bool, torch.float16, torch.bfloat16, torch.complex64]
    tensors = [torch.arange(6).reshape(2, 3).T.to(dtype) for dtype in dtypes]
    tensors += [torch.nn.Parameter(torch.ones(2)), torch.tensor(2**60 + 1), torch.empty(0, 2)]
    for tensor in tensors:
        back = round_trip({"top": tensor, "deep": [tensor]})
        for copy in (back["top"], back["deep"][0]):
            assert copy.dtype == tensor.dtype and torch.equal(copy, tensor)
    with pytest.raises(PayloadError, match=r"value\['s'\].*dense"):
        round_trip({"s": torch.eye(2).to_sparse()})


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "1", "P", "F", "I", "CMYK", "jpeg"])
def test_images_keep_their_pixels(round_trip, mode):
    pil = pytest.importorskip("PIL.Image")
    image = pil.fromarray(np.random.default_rng(0).integers(0, 256, (9, 7, 3), dtype="uint8"))
    if mode == "jpeg":
        image.save(file := io.BytesIO(), "JPEG")
    image = pil.open(file) if mode == "jpeg" else image.convert(mode)
    back = round_trip({"top": image, "deep": [image]})
    for copy in (back["top"], back["deep"][0]):
        assert (copy.mode, copy.size, copy.tobytes()) == (image.mode, image.size, image.tobytes())


loop = []
loop.append(loop)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, {"b": {1}}]}, "value['a'][1]['b'] has the type set"),
        ({"f": print}, "value['f'] has the type builtin_function"),
        ([type("Stamp", (datetime.date,), {})(2026, 1, 1)], "value[0] has the type Stamp"),
        (msgpack.ExtType(1, b"x"), "value has the type ExtType"),
        ({"a": [{"b": msgpack.ExtType(42, b"")}]}, "value['a'][0]['b'] has the type ExtType"),
        ({msgpack.ExtType(3, b""): 1}, "has the type ExtType"),
        ([msgpack.Timestamp(1)], "value[0] has the type Timestamp"),
        ([enum.IntEnum("Color", "RED").RED], "value[0] has the type Color"),
        ({"m": {(1, 2): 3}}, "the key (1, 2) of value['m']"),
        ({"n": 2**64}, "value['n'] cannot be stored"),
        ({"s": "\udc80"}, "value['s'] cannot be stored"),
        ({"o": np.array([None])}, "value['o'] cannot be stored: an array of dtype object"),
        ({"m": np.ma.array([1], mask=True)}, "value['m'] has the type MaskedArray"),
        ({"loop": loop}, "contains itself"),
        (None, "value is None"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_anything_else_is_refused_with_its_path(queue, value, message):
    with pytest.raises(callq.SerializationError, match=re.escape(message)):
        queue.add_job(value)
    assert queue.count() == 0


def test_a_payload_over_the_limit_is_refused(queue, monkeypatch):
    monkeypatch.setattr(payloads, "MAX_BYTES", 1000)
    with pytest.raises(PayloadError, match=r"values\[1\] takes 1,003 bytes; the limit is 1,000"):
        queue.add_jobs([b"", bytes(1000)])


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(data, st.sampled_from([1, 15, 16, 31, 32, 255, 256, 2**16]), st.sampled_from("aé界😀"))
def test_plain_data_is_measured_exactly(value, length, character):
    for each in (value, [character * length, bytes(length), [0.5] * length, {"a": value}]):
        assert sizes.measure(each, 10**9) == len(msgpack.packb(each)) <= sizes.plain_bound(each)


@pytest.mark.slow
def test_whatever_fits_the_limit_is_taken():
    pil = pytest.importorskip("PIL.Image")
    moment = datetime.datetime(2026, 3, 1)
    images = [pil.new(mode, (300, 300)) for mode in ("RGB", "1", "F")]
    for value in ["é" * 99, np.zeros(9), (moment, Path("a"), np.int8(1), uuid.uuid4()), *images]:
        payload = payloads.encode(value)
        assert payloads.encode(value, limit=len(payload)) == payload
        with pytest.raises(PayloadError, match="the limit is"):
            payloads.encode(value, limit=len(payload) - 1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
@pytest.mark.parametrize(
    "value",
    [
        "bytes(501 * 2**20)",
        "{'deep': [(memoryview(bytes(501 * 2**20)).cast('d'),)]}",
        "[bytes(10**6)] * 5000",
        "['é' * 10**6] * 251",
        "[[0.5] * 10**4] * 10**6",
        "{'a': numpy.broadcast_to(0.0, (10**5, 10**5))}",
        "[Image.frombytes('L', (1000, 1000), os.urandom(10**6))] * 600",
    ],
)
def test_a_payload_over_the_limit_is_refused_with_no_room_to_copy_it(run, value):
    pytest.importorskip("PIL")
    program = run(
        f"""
        import resource, numpy, psutil
        from PIL import Image
        value = {value}
        cap = psutil.Process().memory_info().vms + 100_000_000
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        try:
            queue.add_job(value)
        except callq.jobs.PayloadError as error:
            print(error)
        """
    )
    assert program.hear().endswith("bytes; the limit is 500,000,000")


def test_a_payload_that_cannot_be_read_costs_an_attempt_and_is_kept(connect):
    queue = connect(max_attempts=1)
    form = {"ztype": "numpy.ndarray", "b": bytes(8), "dtype": "object", "shape": [1]}
    payload = msgpack.packb({"x": form, "_greedy": True})
    queue._client.store.run(Add(queue.name, ["bad"], [payload]))
    with pytest.raises(PayloadError, match="cannot be read"):
        queue.take()
    assert [job.id for job in queue.jobs("dead")] == ["bad"]
