"""read_examples() returns the same records from protobuf and from the parsing kernel."""

from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import WIRE_LAYOUTS, serialize_example

from recordio import decode_example, read_examples


def test_kernel_results_equal_decode_example(tmp_path, monkeypatch):
    monkeypatch.setattr("recordio.reader._MAX_PROTOBUF_SECONDS", 0)
    irregular_payloads = [
        *(payload for payload, _ in WIRE_LAYOUTS.values()),
        serialize_example(a=b"other dtype"),
        serialize_example(new=0.5),
    ]
    payloads = [serialize_example(a=[i] * (i % 3 + 1), s=b"x" * 200) for i in range(4000)]
    for i in range(0, len(payloads), 97):
        payloads[i] = irregular_payloads[i % len(irregular_payloads)]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    for record, payload in zip(read_examples(path), payloads, strict=True):
        assert repr(sorted(record.items())) == repr(sorted(decode_example(payload).items()))


def test_keys_are_sorted_before_and_after_switch_to_kernel(tmp_path):
    import numba  # noqa: F401  (with Numba loaded, the switch happens within the file)

    payload = serialize_example(z=1) + serialize_example(a=2)
    write_file(tmp_path / "x", encode_frames([payload] * 9000))
    assert {tuple(record) for record in read_examples(tmp_path)} == {("a", "z")}
