"""A model hub in a folder, in place of `huggingface_hub`'s three functions."""

import shutil

from huggingface_hub.utils import filter_repo_objects


class MockHub:
    """`fetched` lists each file that was copied to the cache, and `calls` counts the requests."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.fetched = []
        self.calls = 0
        for function in (self.snapshot_download, self.hf_hub_download, self.try_to_load_from_cache):
            monkeypatch.setattr(f"huggingface_hub.{function.__name__}", function)

    def repository(self, name, revision=None):
        return self.root / "hub" / name / (revision or "main")

    def _cache(self, name, revision):
        return self.root / "cache" / name / (revision or "main")

    def snapshot_download(self, name, *, revision, allow_patterns, **access):
        self.calls += 1
        remote = self.repository(name, revision)
        if not remote.exists():
            raise OSError("404 Not Found")
        held = [str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file()]
        for file in filter_repo_objects(held, allow_patterns=allow_patterns):
            target = self._cache(name, revision) / file
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(remote / file, target)
            self.fetched.append(file)
        return str(self._cache(name, revision))

    def hf_hub_download(self, name, file, *, revision):
        self.snapshot_download(name, revision=revision, allow_patterns=[file])
        return str((self._cache(name, revision) / file).resolve(strict=True))

    def try_to_load_from_cache(self, name, file, cache_dir=None, revision=None):
        path = self._cache(name, revision) / file
        return str(path) if path.exists() else None
