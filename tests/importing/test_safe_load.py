"""`read_torch_file` against torch's own writer and reader, and on files with false sizes."""

import collections
import contextlib
import io
import pickle
import struct
import tracemalloc
import zipfile

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

import edgevid
from edgevid.export import import_checkpoint
from edgevid.models.backbone import create_timm
from edgevid.models.checkpoint import load_checkpoint
from edgevid.models.pickle_reader import read_pickle
from edgevid.models.safe_load import read_torch_file
from tests.importing.originals import Original

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
UNALLOCATABLE_COUNT = 1 << 50  # elements: an attempt to allocate them fails on any machine


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments


class StorageId(tuple):
    """Pickles as a persistent ID."""


class StoragePickler(pickle.Pickler):
    def persistent_id(self, value):
        return tuple(value) if isinstance(value, StorageId) else None


def serialize(content, is_zip, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, _use_new_zipfile_serialization=is_zip, **options)
    return buffer.getvalue()


def write_raw_tensor(path, is_zip, count=6, offset=0, shape=(2, 3), strides=(3, 1), view=None):
    """Write one tensor over a storage of the floats 0 to 5, with the given declared sizes."""
    view_field = () if is_zip else (view,)
    storage = StorageId(("storage", torch.FloatStorage, "0", "cuda:1", count, *view_field))
    buffer = io.BytesIO()
    StoragePickler(buffer, 2).dump(
        Call(torch._utils._rebuild_tensor, storage, offset, shape, strides)
    )
    data = struct.pack("<6f", *range(6))
    if is_zip:
        write_zip(path, {"data.pkl": buffer.getvalue(), "data/0": data})
    else:
        write_legacy(path, buffer.getvalue(), ["0"], struct.pack("<q", 6) + data)
    return path


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(f"archive/{name}", data)
    return path


def write_legacy(path, content_pickle, keys=(), storage_data=b""):
    header = (torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {})
    header_pickles = b"".join(pickle.dumps(value, 2) for value in header)
    path.write_bytes(header_pickles + content_pickle + pickle.dumps([*keys], 2) + storage_data)
    return path


def read_zip_members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def assert_rejected(path, expected_message, read=read_torch_file):
    with pytest.raises(edgevid.ModelError, match=expected_message) as raised:
        read(path)
    assert str(path) in str(raised.value)


def assert_tensors_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@both_formats
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_tensors_of_every_dtype_and_layout_round_trip(is_zip, protocol, path):
    base = torch.arange(24.0).reshape(2, 3, 4)
    dtypes = [
        "float64",
        "float16",
        "bfloat16",
        "complex64",
        "int64",
        "int32",
        "int16",
        "int8",
        "uint8",
        "bool",
    ]
    with_attribute = base.clone()
    with_attribute.note = "pickled through _rebuild_from_type_v2"
    expected = {name: base.to(getattr(torch, name)) for name in dtypes} | {
        "transposed": base.permute(2, 0, 1),
        "sliced": base[1, 1:, ::2],
        "broadcast": base[0, 0].expand(5, 4),
        "scalar": torch.tensor(3.5),
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(base),
        "with_attribute": with_attribute,
        "uint16": base.to(torch.uint16),  # pickled through _rebuild_tensor_v3
    }
    path.write_bytes(serialize(expected, is_zip, pickle_protocol=protocol))
    actual = read_torch_file(path)
    assert_tensors_equal(actual, expected)
    assert actual["sliced"].data_ptr() == actual["transposed"].data_ptr() + 16 * 4


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda values: (
            st.lists(values)
            | st.lists(values).map(tuple)
            | st.dictionaries(st.text() | st.tuples(st.integers(), st.none()), values)
        ),
        max_leaves=12,
    ),
    st.integers(2, pickle.HIGHEST_PROTOCOL),
)
def test_read_pickle_returns_any_plain_data(value, protocol):
    file = io.BytesIO(pickle.dumps([value, value], protocol) + b"next")
    assert read_pickle(file, pytest.fail, pytest.fail) == [value, value]
    assert file.read() == b"next"


def test_python_2_ordered_dict_and_byte_strings_are_read(path):
    # OrderedDict([["epoch", 3], ["raw", "\xff"]]), with Python 2's SHORT_BINSTRING.
    content = b"\x80\x02ccollections\nOrderedDict\n](](U\x05epochK\x03e](U\x03rawU\x01\xffee\x85R."
    expected = pickle.loads(content, encoding="latin1")
    assert read_torch_file(write_legacy(path, content)) == expected == {"epoch": 3, "raw": "\xff"}


def test_legacy_storage_view_matches_torch_load(path):
    write_raw_tensor(path, False, offset=1, shape=(2,), strides=(1,), view=("1", 2, 3))
    expected = torch.load(path, "cpu", weights_only=False)
    assert expected.tolist() == [3, 4]
    assert_tensors_equal(read_torch_file(path), expected)
    write_raw_tensor(path, False, shape=(2,), strides=(1,), view=("1", 2, 5))
    assert_rejected(path, "exceeds its storage of 6 elements")


def test_big_endian_and_deflated_zip_files_are_read(path):
    members = read_zip_members(serialize(torch.tensor([1.5, -2.0]), True))
    members |= {"byteorder": b"big", "data/0": struct.pack(">2f", 1.5, -2.0)}
    assert read_torch_file(write_zip(path, members, zipfile.ZIP_DEFLATED)).tolist() == [1.5, -2.0]


def test_zip_crc_is_checked_unless_torch_omitted_it(path, request):
    tensor = torch.full((4,), 1.5)
    path.write_bytes(serialize(tensor, True).replace(struct.pack("<f", 1.5), bytes(4), 1))
    assert_rejected(path, "Bad CRC")
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(False)
    path.write_bytes(serialize(tensor, True))
    assert_tensors_equal(read_torch_file(path), tensor)


@both_formats
def test_unsupported_tensors_do_not_hide_the_weights(is_zip, path):
    extras = [torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.tensor([1j]).conj()]
    path.write_bytes(serialize({"extras": extras, "weight": torch.eye(3)}, is_zip))
    content = read_torch_file(path)
    assert_tensors_equal(content["weight"], torch.eye(3))
    assert [isinstance(extra, torch.Tensor) for extra in content["extras"]] == [False] * 3


@both_formats
@pytest.mark.parametrize(
    ("sizes", "expected_message"),
    [
        ({"count": UNALLOCATABLE_COUNT}, "declares? (at least )?4,503,599,627,370,"),
        ({"count": 7}, "declares 28 bytes|declares 7 elements"),
        ({"count": -1}, "-1 elements"),
        ({"offset": 1}, "exceeds its storage of 6 elements"),
        ({"shape": (UNALLOCATABLE_COUNT, 3)}, "exceeds its storage of 6 elements"),
        ({"strides": (4, 1)}, "exceeds its storage of 6 elements"),
        ({"strides": (-3, 1)}, "invalid offset, shape or strides"),
        ({"strides": (1,)}, "invalid offset, shape or strides"),
        ({"shape": (UNALLOCATABLE_COUNT, 3), "strides": (0, 1)}, "limit for a file of this size"),
    ],
)
def test_false_tensor_sizes_are_rejected(is_zip, sizes, expected_message, path):
    assert read_torch_file(write_raw_tensor(path, is_zip)).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert_rejected(write_raw_tensor(path, is_zip, **sizes), expected_message)


def test_legacy_storage_without_data_is_rejected(path):
    data = write_raw_tensor(path, False).read_bytes()
    path.write_bytes(data.replace(pickle.dumps(["0"], 2), pickle.dumps([], 2)))
    assert_rejected(path, "list of storages differs")


def test_zip_member_larger_than_the_file_is_rejected(path):
    data = bytearray(write_raw_tensor(path, True).read_bytes())
    uncompressed_size_offset = data.rindex(b"PK\x01\x02") + 24  # in the last directory entry
    struct.pack_into("<I", data, uncompressed_size_offset, 2_000_000_000)
    path.write_bytes(data)
    assert_rejected(path, "data/0 declares 2,000,000,000 bytes")


def test_zip_bomb_is_rejected(path):
    members = read_zip_members(serialize(torch.zeros(10_000_000), True))
    assert read_torch_file(write_zip(path, members)).shape == (10_000_000,)
    assert_rejected(write_zip(path, members, zipfile.ZIP_DEFLATED), "members declare 40,000,")


def create_shared_lists(depth):
    """Return nested lists that pickle in O(depth) bytes and have 2**depth leaves."""
    value = []
    for _ in range(depth):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"\x80\x04\x8e" + struct.pack("<Q", 1 << 30) + b".", "expected 1073741824 bytes"),
        (pickle.dumps(create_shared_lists(60), 2), "limit for a file of this size"),
        (b"\x80\x02]q\x00h\x00a.", "cyclic"),
        (b"\x80\x02)" + b"\x85" * 200 + b".", "nested over 100 deep"),
        (b"\x80\x02X\x00\x10\x00\x00" + b"x" * 4096 + b"q\x00h\x00\x93.", "name of 8193"),
        (b"\x80\x02h\x05.", "invalid operands for BINGET at byte"),
    ],
    ids=["bytes-length", "shared-lists", "cycle", "depth", "global-name", "memo-index"],
)
def test_malformed_pickle_is_rejected_without_allocating(content, expected_message, path):
    assert read_torch_file(write_legacy(path, pickle.dumps(create_shared_lists(1), 2))) == [[], []]
    write_legacy(path, content)
    tracemalloc.start()
    try:
        assert_rejected(path, expected_message)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000_000


def test_deeply_nested_dict_key_is_omitted(path):
    nested_key = b")" + b"\x85" * 200_000  # hash() of this tuple overflows the C stack
    content = b"\x80\x02}(" + nested_key + b"K\x01K\x02K\x03u."
    assert read_torch_file(write_legacy(path, content)) == {2: 3}


@pytest.fixture(scope="module")
def fuzz_path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "mutated.pth"


@pytest.mark.parametrize("target", ["zip", "zip-pickle", "legacy"])
@settings(max_examples=300)
@given(mutations=st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), max_size=4))
def test_mutated_file_loads_or_raises_model_error(target, mutations, fuzz_path):
    content = {"state_dict": collections.OrderedDict(w=torch.eye(3), b=torch.arange(2)), "epoch": 1}
    original = serialize(content, target != "legacy")
    members = read_zip_members(original) if target == "zip-pickle" else None
    data = bytearray(members["data.pkl"] if members else original)
    for fraction, byte in mutations:
        data[int(fraction * len(data))] = byte
    if members:  # with a valid CRC, so that the mutations reach the pickle reader
        write_zip(fuzz_path, members | {"data.pkl": data})
    else:
        fuzz_path.write_bytes(data)
    if mutations:
        with contextlib.suppress(edgevid.ModelError):
            read_torch_file(fuzz_path)
    else:
        assert_tensors_equal(read_torch_file(fuzz_path), content)


def test_safetensors_file_with_a_false_shape_is_rejected(tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file({"weight": torch.ones(1000)}, path)
    assert read_torch_file(path)["weight"].shape == (1000,)
    path.write_bytes(path.read_bytes().replace(b"[1000]", b"[9000]"))
    assert_rejected(path, "corrupt or truncated")


@pytest.mark.parametrize(
    ("part", "fields", "expected_message"),
    [
        # Allocating this head would take 600 GB.
        ("head", {"width": 65536, "hidden": 65536}, r"embed.weight has shape \[256, 192\]"),
        ("backbone", {"name": "vit_gigantic_patch14_224"}, "backbone.net.cls_token is missing"),
        ("backbone", {"options": {"side": 100_000}}, "input size is 100000"),
        (
            "backbone",
            {
                "library": "resnet",
                "options": {
                    **{"channels": 3, "stem": 8, "bottleneck": False},
                    "stages": [{"blocks": 10**9, "inner": 8, "outer": 8, "stride": 1}],
                },
            },
            "block count is 1000000000",
        ),
    ],
)
def test_spec_that_contradicts_the_weights_is_rejected(
    part, fields, expected_message, models, path
):
    content = torch.load(models("trn").checkpoint)
    torch.save(content, path)
    assert load_checkpoint(path).spec.branch.head.width == 256
    content["model"]["branches"][0][part].update(fields)
    torch.save(content, path)
    assert_rejected(path, expected_message, load_checkpoint)


def test_import_checks_all_shapes_before_allocating_the_network(path):
    state_dict = Original().state_dict()
    torch.save(state_dict, path)
    assert import_checkpoint(path).spec.branch.backbone.library == "resnet"
    # These two set the stage's width, for which one 3×3 convolution would take 36 TB.
    for name in ("conv1", "conv2"):
        state_dict[f"base_model.layer3.0.{name}.weight"] = torch.zeros(1_000_000, 1, 1, 1)
    torch.save(state_dict, path)
    assert_rejected(path, r"conv2.weight is \[1000000, 1, 1, 1\]", import_checkpoint)


@both_formats
def test_backbone_weights_from_torchvision_give_its_features(is_zip, path):
    reference = torchvision.models.resnet18().eval()
    path.write_bytes(serialize(reference.state_dict(), is_zip))
    reference.fc = torch.nn.Identity()
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(create_timm("resnet18", True, path)(images), reference(images))


@both_formats
@pytest.mark.parametrize("key", ["state_dict", "model", "state_dict_ema"])
def test_backbone_weights_are_read_from_a_training_checkpoint(is_zip, key, path):
    expected = timm.create_model("test_resnet", num_classes=0)
    marker_path = path.with_name("marker")
    content = {"model": timm.create_model("test_resnet").state_dict()}  # the lowest preference
    content[key] = torch.nn.DataParallel(expected).state_dict()
    content["options"] = Call(open, str(marker_path), "w")
    path.write_bytes(serialize(content, is_zip))
    assert_tensors_equal(create_timm("test_resnet", True, path).state_dict(), expected.state_dict())
    assert not marker_path.exists()
    path.write_bytes(serialize({"options": content["options"]}, is_zip))
    assert_rejected(path, "no state dict", lambda path: create_timm("test_resnet", True, path))
