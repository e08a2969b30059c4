import gzip

import pytest

import feedline as fl


@pytest.mark.parametrize("shards", [97, 100])
def test_shards_larger_than_the_buffer_stay_mixed_to_the_end(tmp_path, shards):
    for shard in range(shards):
        (tmp_path / f"{shard:03}.txt.gz").write_bytes(gzip.compress(b"%d\n" % shard * 2000))
    loader = fl.DataLoader(fl.read_text(tmp_path).shuffle(buffer_size=200), 100, seed=0)
    classes = [len(set(batch["text"])) for batch in loader]
    assert min(classes[0], classes[len(classes) // 2], classes[-10]) >= 8
