"""The eviction rules of `BoundedCache`."""

from recordio.pipeline.core.bounded_cache import BoundedCache


def fill_cache(cache, sizes):
    for key, size in sizes.items():
        cache.put(key, key, size)
    return cache


def test_oldest_entries_are_evicted_until_the_total_size_fits():
    cache = fill_cache(BoundedCache(10), {"a": 4, "b": 4, "c": 2})
    cache.get("a")
    cache.put("d", "d", 5)
    assert cache.list_values() == ["c", "d"]


def test_put_makes_an_entry_the_latest_and_replaces_its_size():
    cache = fill_cache(BoundedCache(10), {"a": 8, "b": 2})
    fill_cache(cache, {"a": 1, "c": 7})
    assert cache.list_values() == ["b", "a", "c"]


def test_min_count_overrides_max_size_but_not_max_count():
    sizes = {"a": 9, "b": 9, "c": 9}
    assert fill_cache(BoundedCache(1, min_count=2), sizes).list_values() == ["b", "c"]
    assert fill_cache(BoundedCache(100, max_count=0), sizes).list_values() == []


def test_pop_releases_the_size_of_an_entry():
    cache = fill_cache(BoundedCache(10), {"a": 5, "b": 5})
    assert cache.pop("b") == "b"
    assert cache.pop("b") is None
    cache.put("c", "c", 5)
    assert cache.list_values() == ["a", "c"]


def test_evict_before_ignores_an_absent_key():
    cache = fill_cache(BoundedCache(10), dict.fromkeys("abc", 1))
    cache.evict_before("z")
    assert "a" in cache
    cache.evict_before("b")
    assert cache.list_values() == ["b", "c"]
