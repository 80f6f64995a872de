"""Binary tensors with exactly one thing wrong."""

import struct

from hypothesis import strategies as st


def packed(texts):
    return b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in texts)


def described(shape, size, datatype="BYTES"):
    return {"name": "TEXT", "shape": shape, "datatype": datatype, "parameters": {"binary_data_size": size}}


@st.composite
def malformed(draw):
    texts = draw(st.lists(st.text("ab語", min_size=1, max_size=5), min_size=1, max_size=4))
    shape, data = [len(texts)], packed(texts)
    cut, junk = data[: draw(st.integers(0, len(data) - 1))], draw(st.binary(min_size=1, max_size=6))
    other_size = draw(
        (st.integers(-(2**70), 2**70) | st.sampled_from(["7", 1.5, [], True])).filter(lambda n: n != len(data))
    )
    other_shape = draw(
        st.lists(st.integers(-2, 2**65), max_size=6).filter(lambda s: len(texts) not in s and s != [2, 2]) | st.none()
    )
    faults = [
        (described(shape, len(data)), cut),
        (described(shape, len(cut)), cut),
        (described(shape, len(data)), data + junk),
        (described(shape, len(data + junk)), data + junk),
        (described(shape, other_size), data),
        (described(other_shape, len(data)), data),
        (described(shape, len(data), "FP32"), data),
        (described(shape, len(data)), struct.pack("<I", draw(st.integers(len(data), 2**32 - 1))) + data[4:]),
        (described(shape, len(data)), data[:-1] + b"\xff"),
    ]
    return draw(st.sampled_from(faults))
