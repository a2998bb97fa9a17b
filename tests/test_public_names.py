"""Every name that the user docs of 0.1.0 show is still at its import path."""

import dataclasses
import pkgutil

import pytest

PUBLIC_NAMES = {
    "edgevid": "load Model Stream Watch Camera Prediction Event Stats Error VideoError ModelError "
    "DataError DeviceError DeliveryError FrameError UsageError",
    "edgevid:Model": "predict watch stream close labels frames window engine",
    "edgevid:Stream": "push wants reset flush stats close",
    "edgevid:Watch": "stats flush close",
    "edgevid:Prediction": "label confidence scores logits time source ready events event_scores",
    "edgevid:Event": "id label start end confidence as_dict",
    "edgevid:Stats": "fps latency_ms latency_p99_ms memory_mb frames key_frames dropped state",
    "edgevid:Camera": "url name region mirror fps size transport timeout verify",
    "edgevid.runtime.events:Tracker": "update flush",
    "edgevid.delivery": "Outlet AnnotatedVideo Clips Mqtt Page record",
    "edgevid.delivery:Outlet": "open on_prediction on_event on_state on_end close",
    "edgevid.training": "train Finetune",
    "edgevid.training:Finetune": "patience",
    "edgevid.comparison": "compare",
    "edgevid.export": "export export_module create_head import_checkpoint Preprocess",
    "edgevid.bundle.amend": "store_outputs",
    "edgevid.bundle.spec:ModelSpec": "with_thresholds outputs branch",
    "edgevid.bundle.spec:Output": "smoothing min_length",
    "edgevid.scanning": "scan",
    "edgevid.kernels": "TritonHead triton_preprocess",
    "edgevid.models.checkpoint": "load_checkpoint",
    "edgevid.models.network": "HEADS",
    "edgevid.models.head:Head": "kernel_weights",
    "edgevid.datasets": "read_dataset",
    "edgevid.analysis": "evaluate evaluate_recordings explain align write_plot write_report",
    "edgevid.runtime.feeds": "Feed",
    "edgevid.video.sampling": "Grid",
    "edgevid.runtime.engines.base:Engine": "step",
}


@pytest.mark.parametrize("owner_name", PUBLIC_NAMES)
def test_public_names_exist(owner_name):
    owner = pkgutil.resolve_name(owner_name)
    fields = {f.name for f in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else ()
    names = PUBLIC_NAMES[owner_name].split()
    assert [name for name in names if name not in fields and not hasattr(owner, name)] == []
