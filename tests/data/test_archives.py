import tarfile

import pytest
from data.writers import make_image_tree, make_images, write_archive

from fedward.core.errors import FedwardError
from fedward.data import limits
from fedward.data.load import load_dataset

TREE = make_image_tree(make_images(10), "ab" * 5)


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz"])
@pytest.mark.parametrize("kept", [0, 100, 4608, 5000])  # 4608 ends between two members of the plain tar
def test_truncated_archive_raises_and_is_not_cached(root, cache, name, kept):
    archive = write_archive(root / name, TREE)
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(FedwardError, match=f"cannot read .*{name}"):
        load_dataset("images", archive)
    assert not list(cache.iterdir())


def test_wrong_checksum_raises(root):
    content = bytearray((archive := write_archive(root / "a.tar.gz", TREE)).read_bytes())
    content[-8] ^= 1
    archive.write_bytes(content)
    with pytest.raises(FedwardError, match="CRC"):
        load_dataset("images", archive)


def test_members_can_neither_write_nor_read_outside(root):
    (root / "private.png").write_bytes(TREE["a/000.png"])
    archive = write_archive(root / "a.tar", TREE | {"../escaped.txt": b"!", f"{root}/escaped.txt": b"!"})
    with tarfile.open(archive, "a") as tar:
        link = tarfile.TarInfo("a/link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(root / "private.png")
        tar.addfile(link)
    dataset = load_dataset("images", archive)
    assert len(dataset.train) + len(dataset.test) == 10
    assert not any((directory / "escaped.txt").exists() for directory in (root, root.parent))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bomb.zip", "bomb.npz"])
def test_decompression_bomb_is_rejected(root, name):
    bomb = write_archive(root / "bomb.zip", {"x.npy": bytes(65 << 20)}).rename(root / name)
    with pytest.raises(FedwardError, match="over 200 times its size"):
        load_dataset("images", bomb)


def test_archive_member_limit(root, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILES", 9)
    with pytest.raises(FedwardError, match="over 9 files"):
        load_dataset("images", write_archive(root / "a.tar", TREE))
