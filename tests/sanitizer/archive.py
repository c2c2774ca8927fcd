"""The file of recorded calls: a zip with a JSON index, and each distinct run of bytes once.

A case is a list of custom calls. Each is a dict with:

  name                the pass's, such as "forward"
  version, kernels    the attributes
  program             the attribute, as the bytes of its int64 words
  arguments, results  for each buffer its shape, dtype and size in bytes, and an argument's data
  expected            the CPU's output, described like an argument, or None
"""

import hashlib
import json
import zipfile


def write(path, cases):
    blobs = {}

    def store(data):
        digest = hashlib.sha256(data).hexdigest()
        blobs[digest] = data
        return {"blob": digest}

    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("index.json", json.dumps(cases, default=store))
        for digest, data in blobs.items():
            file.writestr(digest, data)


def read(path):
    with zipfile.ZipFile(path) as file:
        return json.loads(
            file.read("index.json"),
            object_hook=lambda x: file.read(x["blob"]) if "blob" in x else x,
        )
