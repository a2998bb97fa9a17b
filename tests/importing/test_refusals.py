"""Files that must not run, and files that cannot be imported."""

import argparse
import collections
import os
import pathlib
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import edgevid
from edgevid.export import import_checkpoint
from edgevid.importers.mmaction_config import parse_config
from tests.importing.originals import Original, config, resnet
from tests.support import assert_refused, run_cli_in_process

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def refusal(path, **options):
    with pytest.raises(edgevid.ModelError) as caught:
        import_checkpoint(path, **options)
    assert str(path) in str(caught.value)
    # pytest names the directory after the test, so the path could satisfy a check on the cause.
    return str(caught.value).replace(str(path.parent), "")


def save(content, path, zipped=True):
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    return path


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class SettingsDict(dict):
    pass


@FORMATS
@pytest.mark.parametrize("how", ["open", "exec", "method", "os"])
def test_a_pickle_that_would_write_a_file_writes_nothing(how, zipped, path):
    mark = path.with_name("mark")
    payload = {
        "open": Calls(open, str(mark), "w"),
        "exec": Calls(exec, f"open({str(mark)!r}, 'w').close()"),
        "method": Calls(pathlib.Path.touch, mark),
        "os": Calls(os.mkdir, str(mark)),
    }[how]
    save({"state_dict": Original().state_dict(), "extra": payload}, path, zipped)
    if how == "os":
        assert "mkdir" in refusal(path)
    else:
        assert import_checkpoint(path).spec.frames == 4
    expected_cause = r"calls \w+\.mkdir" if how == "os" else "is not an edgevid checkpoint"
    with pytest.raises(edgevid.ModelError, match=expected_cause):
        edgevid.load(path)
    assert not mark.exists()

    extra = torch.load(path, weights_only=False)["extra"]  # the test's own payload does work
    getattr(extra, "close", bool)()
    assert mark.exists()


def test_code_in_the_configuration_is_not_run(path):
    mark = path.with_name("mark")
    code = f"open({str(mark)!r}, 'w')"
    text = f"import os\n{code}\nlog = {code}\n" + config(f"pretrained={code}")
    network = import_checkpoint(Original("mmaction2").save(path, meta={"cfg": text}))
    assert network.spec.branch.preprocess.short_side == 72
    assert not mark.exists()


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(min_size=1), inner),
        max_leaves=8,
    )
)
def test_the_configuration_reader_gives_back_any_literal(value):
    assert parse_config(f"a = {value!r}\nb = dict(c=a)") == {"a": value, "b": {"c": value}}


@FORMATS
def test_foreign_objects_beside_the_weights_are_passed_over(zipped, path):
    extras = {
        "args": argparse.Namespace(root=pathlib.Path("data"), rates=range(3)),
        "numpy": [np.float64(1), np.arange(6).reshape(2, 3), np.random.RandomState(0)],
        "counts": collections.defaultdict(int, a=1),
        "recent": collections.deque([1, 2], 5),
        "settings": SettingsDict(a=[1], b=frozenset("ab")),
    }
    save({"state_dict": Original().state_dict(), **extras}, path, zipped)
    assert import_checkpoint(path).spec.frames == 4


@FORMATS
@pytest.mark.parametrize("share", [0.0001, 0.002, 0.5, 0.9999])
def test_a_truncated_file(zipped, share, path):
    data = save(Original().state_dict(), path, zipped).read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    assert "truncated" in refusal(path)


def test_files_of_other_kinds(path):
    path.write_text("<html>Sign in to download</html>")
    assert_refused(run_cli_in_process("export", path), path, "not a checkpoint")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("models/notes.txt", "")
    assert "not a checkpoint" in refusal(path)
    assert "No such file" in refusal(path.with_name("absent.pth"))
    assert "state_dict()" in refusal(save(resnet(), path))
    assert "no state dict" in refusal(save([1, 2], path))
    assert "weights are weight, bias" in refusal(save(torch.nn.Linear(2, 2).state_dict(), path))
    assert "state_dict()" in refusal(save(torch.nn.Linear(2, 2), path, zipped=False))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", "")
        archive.writestr("model/constants.pkl", "")
    assert "TorchScript" in refusal(path)


def test_an_image_classifier(path):
    assert "image classifier" in refusal(save(resnet().state_dict(), path))
    wrapped = {f"backbone.{key}": tensor for key, tensor in resnet().state_dict().items()}
    assert "image classifier" in refusal(save(wrapped | {"head.fc.weight": torch.ones(2, 2)}, path))


def test_running_a_foreign_checkpoint_names_export(path):
    with pytest.raises(edgevid.ModelError, match="edgevid export"):
        edgevid.load(Original().save(path))


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("trn", "layer2.0.conv1.", "layer2.0.conv1.net."),
        ("epic", "layer2.0.", "layer2.0.net."),
        ("mmaction2", "layer2.0.conv1.conv.", "layer2.0.conv1.conv.net."),
    ],
)
def test_tsm_is_known_by_its_keys_alone(family, old, new, path):
    state = Original(family, "avg").state_dict("module.")
    message = refusal(save({key.replace(old, new): t for key, t in state.items()}, path))
    assert "is a TSM model" in message
    assert "cached" in message


@pytest.mark.parametrize(
    ("backbone", "name"),
    [
        ("ResNetTSM", "a TSM"),
        ("ResNet3dSlowFast", "a SlowFast"),
        ("ResNet3dSlowOnly", "a SlowOnly"),
        ("ResNet3d", "an I3D"),
        ("X3D", "an X3D"),
        ("C2D", "a C2D"),
        ("TimeSformer", "a TimeSformer"),
        ("MobileNetV2", "MobileNetV2, is not one"),
        ("timm.resnetblur50", "resnetblur50, is not one"),
    ],
)
def test_a_configuration_names_what_shapes_do_not_show(backbone, name, path):
    text = config().replace("'ResNet'", repr(backbone))
    assert name in refusal(Original("mmaction2", "avg").save(path, meta={"cfg": text}))


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("backbone.fast_path.conv1.conv.weight", "SlowFast"),
        ("s1.pathway1_stem.conv.weight", "SlowFast"),
        ("Conv3d_1a_7x7.conv3d.weight", "an I3D"),
        ("stem.0.weight", "3D network"),
    ],
)
def test_3d_networks_without_a_configuration(key, name, path):
    assert name in refusal(save({"model_state": {key: torch.ones(2, 3, 3, 3, 3)}}, path))


def test_epic_states_that_it_is_tsm(path):
    assert "TSM" in refusal(Original("epic", "avg").save(path, model_type="tsm-nl"))


def test_rgb_differences(path):
    assert "RGBDiff" in refusal(Original(net=resnet(channels=15)).save(path))


def test_missing_left_over_and_misshapen_weights_are_listed_together(path):
    state = Original(net=resnet((2, 2, 2, 2))).state_dict("module.")
    gone = ["base_model.layer2.0.conv1.weight", "consensus.fc_fusion_scales.1.3.bias"]
    for key in gone:
        del state[f"module.{key}"]
    state["module.attention.weight"] = torch.ones(3)
    state["module.base_model.bn1.bias"] = torch.ones(7)
    message = refusal(save(state, path))
    assert f"Missing: {', '.join(gone)}\n" in message
    assert "Left over: attention.weight\n" in message
    assert "base_model.bn1.bias is [7], not [64]" in message


@pytest.mark.parametrize("family", ["trn", "mmaction2", "epic"])
def test_no_head_or_stem_weight_can_be_lost_unnoticed(family, path):
    state = Original(family, frames=3, width=4).state_dict()
    unused = ("num_batches_tracked", "classifiers.1.", ".layer")
    for key in (key for key in state if not any(part in key for part in unused)):
        assert key in refusal(save({k: tensor for k, tensor in state.items() if k != key}, path))


def test_a_lost_block_is_not_taken_for_a_shallower_network(path):
    state = Original(net=resnet((2, 2, 2, 2))).state_dict()
    state = {key: tensor for key, tensor in state.items() if "layer3.1." not in key}
    message = refusal(save({"arch": "resnet18", "state_dict": state}, path))
    assert "Missing: base_model.layer3.1.conv1.weight" in message
