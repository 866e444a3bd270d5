"""How much of a state passes through host memory at once, and its checksums."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint._src.serialization import replica_slices

from ragen_jax.mesh import make_mesh
from ragen_jax.runs import checkpoints
from ragen_jax.runs.logs import best_step

ARRAY_BYTES, ARRAYS = 4000, 6


def weights():
    return {f"w{at}": jnp.full(ARRAY_BYTES // 4, at, jnp.float32) for at in range(ARRAYS)}


@pytest.fixture
def copies(monkeypatch):
    """The bytes of each copy to the host, with room for two arrays in a part."""
    sizes, transfer = [], replica_slices.transfer_arrays_to_host

    def counted(arrays, *positional, **named):
        sizes.append(sum(array.nbytes for array in arrays))
        return transfer(arrays, *positional, **named)

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", counted)
    monkeypatch.setattr(checkpoints, "_PART_GB", 2.5 * ARRAY_BYTES / 10**9)
    return sizes


@pytest.mark.parametrize(("whole_up_to", "parts"), [(ARRAYS, [6]), (ARRAYS - 1, [2, 2, 2])])
def test_a_large_state_is_copied_in_parts_before_the_next_step(
    whole_up_to, parts, copies, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "_COPIED_WHOLE", whole_up_to * ARRAY_BYTES)
    with checkpoints.Checkpoints(tmp_path, set, {}, 3) as saved:
        saved.save(0, {"actor": (donated := weights())})
        assert copies == [count * ARRAY_BYTES for count in parts]
        for array in donated.values():
            array.delete()
    restored = checkpoints.restore(tmp_path, 0, make_mesh(1), {"actor": weights()})
    jax.tree.map(np.testing.assert_array_equal, restored["actor"], weights())


def test_frozen_weights_are_copied_in_parts_without_a_warning(copies, tmp_path, caplog):
    checkpoints.save_frozen(tmp_path, weights())
    assert copies == [2 * ARRAY_BYTES] * 3 and not caplog.messages


@pytest.fixture
def restore(tmp_path):
    checkpoints.save_frozen(tmp_path, weights())
    with checkpoints.Checkpoints(tmp_path, set, weights(), 3) as saved:
        saved.save(0, {"actor": weights()})
    like = {"actor": weights(), checkpoints.FROZEN: weights()}

    def restore():
        return checkpoints.restore(tmp_path, 0, make_mesh(1), like)

    jax.tree.map(np.testing.assert_array_equal, restore(), like)
    return restore


@pytest.mark.parametrize("item", ["0/actor", "frozen"])
def test_one_changed_bit_is_noticed(restore, tmp_path, item):
    changed = weights()
    changed["w1"] = changed["w1"].at[7].set(np.nextafter(np.float32(1), 9))
    with ocp.StandardCheckpointer() as other:
        other.save(tmp_path / item, changed, force=True)
    with pytest.raises(checkpoints.Damaged, match=f"{item.strip('0/')} is not what was saved"):
        restore()


@pytest.mark.parametrize(("version", "lost"), [(1, None), (1, "actor"), (2, "frozen"), (2, None)])
def test_a_checkpoint_that_has_lost_a_checksum_is_damaged(restore, tmp_path, version, lost):
    file = tmp_path / "0/format/metadata"
    sums = {name: x for name, x in json.loads(file.read_text())["sums"].items() if name != lost}
    file.write_text(json.dumps({"format_version": version} | ({"sums": sums} if lost else {})))
    with pytest.raises(checkpoints.Damaged):
        restore()


def test_without_a_verdict_the_best_step_goes_by_reward():
    records = [{"step": step, "val/A/reward": x} for step, x in enumerate([-3.0, -1.0, -2.0])]
    assert best_step(records, range(3)) == 1
    records[2]["val/A/success"] = 0.1  # its first verdict
    assert best_step(records, range(3)) == 2


def test_a_tie_in_success_goes_by_the_score_and_without_one_to_the_latest():
    records = [{"step": n, "val/A/success": 0.0, "val/A/reward": -n} for n in range(4)]
    assert best_step(records, range(4)) == 3
    for record, score in zip(records, [900.0, 1700.0, 1200.0, None], strict=True):
        record["val/A/final_score"] = score
    assert best_step(records, range(4)) == 1 and best_step(records, [0, 2, 3]) == 2
    records[0]["val/A/success"] = 0.01
    assert best_step(records, range(4)) == 0
