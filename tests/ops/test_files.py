import numpy as np
import pytest

from numpyro_nonparam.ops.files import read_arrays, write_arrays

TREE = {"a/b": np.arange(6.0).reshape(2, 3), 3: [(np.float32(2), None), "text", 1.5, True]}


def test_a_tree_comes_back(tmp_path):
    write_arrays(tmp_path / "file", TREE, {"version": 1})
    tree, meta = read_arrays(tmp_path / "file")
    np.testing.assert_equal(tree, TREE)
    assert meta == {"version": 1} and tree[3][0][0].dtype == np.float32
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    write_arrays(tmp_path / "file", TREE, {})
    with pytest.raises(TypeError, match="object"):
        write_arrays(tmp_path / "file", {"a": object()}, {})

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_arrays(tmp_path / "file", {}, {})
    np.testing.assert_equal(read_arrays(tmp_path / "file")[0], TREE)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_file_cut_anywhere_is_refused(tmp_path):
    write_arrays(path := tmp_path / "file", TREE, {})
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            read_arrays(path)


def test_a_changed_value_is_refused(tmp_path):
    write_arrays(path := tmp_path / "file", TREE, {})
    path.write_bytes(path.read_bytes().replace(np.float64(5).tobytes(), np.float64(6).tobytes()))
    with pytest.raises(ValueError, match="damaged"):
        read_arrays(path)
