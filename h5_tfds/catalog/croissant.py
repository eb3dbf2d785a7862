"""A dataset's description in Croissant 1.0, the JSON-LD vocabulary of MLCommons."""

import re
from typing import Any

from h5_tfds import locations
from h5_tfds.catalog.entries import Entry
from h5_tfds.examples.schema import Field
from h5_tfds.hdf5.types import BYTES

_CROISSANT_TERMS = (
    "citeAs column extract field fileProperty fileObject fileSet format includes isLiveDataset "
    "jsonPath key md5 parentField path recordSet references regex repeated replace samplingRate "
    "separator source subField transform"
)
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "data": {"@id": "cr:data", "@type": "@json"},
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    "examples": {"@id": "cr:examples", "@type": "@json"},
    **{term: f"cr:{term}" for term in _CROISSANT_TERMS.split()},
}
_TYPES = {
    "b": "sc:Boolean",
    "i": "sc:Integer",
    "u": "sc:Integer",
    "f": "sc:Float",
    "c": "sc:Number",
}


def describe(entry: Entry, details: dict[str, Any]) -> dict[str, Any]:
    file_format = details["file_formats"][0]
    known = {field.key: field for field in entry.manifest.schema} if entry.manifest else {}
    optional = {
        "license": details["license"],
        "citeAs": details["citation"],
        "datePublished": (details["created"] or "")[:10],
    }
    return {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.0",
        "name": _identifier(entry.name),
        "version": entry.version,
        "description": details["description"] or f"Load it with {details['load']}.",
        "url": details["homepage"] or locations.public(entry.folder),
        **{key: value for key, value in optional.items() if value},
        "distribution": [
            {
                "@type": "cr:FileSet",
                "@id": "shards",
                "name": "shards",
                "description": f"Records of tf.train.Example in {locations.public(entry.folder)}.",
                "encodingFormat": f"application/x-{file_format.replace('_', '-')}",
                "includes": f"*.{file_format}-*",
            }
        ],
        "recordSet": [
            {
                "@type": "cr:RecordSet",
                "@id": "examples",
                "name": "examples",
                "description": ", ".join(
                    f"{n:,} in {split}" for split, n in details["splits"].items()
                ),
                "field": [
                    _field(number, key, kind, known.get(key))
                    for number, (key, kind) in enumerate(details["features"].items())
                ],
            }
        ],
    }


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)[:200]


def _field(number: int, key: str, kind: str, field: Field | None) -> dict[str, Any]:
    data_type = "sc:Text"
    if field and field.kind in ("image", "encoded"):
        data_type = "sc:ImageObject"
    elif field and field.dtype != BYTES:
        data_type = _TYPES[field.dtype.kind]
    return {
        "@type": "cr:Field",
        "@id": f"examples/{number}_{_identifier(key)}",
        "name": key,
        "description": f"{kind}. {field.doc if field else ''}".strip(),
        "dataType": data_type,
        "repeated": bool(field and field.as_stored().shape),
        "source": {"fileSet": {"@id": "shards"}, "extract": {"column": key}},
    }
