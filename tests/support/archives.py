"""Taking a bundle's zip apart and putting it together again, without the product's own reader or writer."""

import io
import json
import zipfile

from ragtune.runtime.bundle import digest_of


def unzipped(bundle):
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def with_matching_digest(files, path, content):
    """A model's files with one replaced, as a faulty writer would give them, so the loader goes on to the content."""
    manifest = json.loads(files["manifest.json"])
    manifest["digests"][path] = digest_of(content)
    return files | {path: content, "manifest.json": json.dumps(manifest)}
