"""A model's description, and the file that carries a model to a device."""

from edgevid.bundle.file import Bundle, BundleWriter, is_bundle
from edgevid.bundle.manifest import (
    FORMAT_VERSION,
    BranchParts,
    Graph,
    Layer,
    Manifest,
    Map,
    Program,
    Variant,
)
from edgevid.bundle.spec import BackboneSpec, Branch, HeadSpec, ModelSpec, Output, Preprocess

__all__ = [
    "FORMAT_VERSION",
    "BackboneSpec",
    "Branch",
    "BranchParts",
    "Bundle",
    "BundleWriter",
    "Graph",
    "HeadSpec",
    "Layer",
    "Manifest",
    "Map",
    "ModelSpec",
    "Output",
    "Preprocess",
    "Program",
    "Variant",
    "is_bundle",
]
