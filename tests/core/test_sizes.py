import pytest

from streamgpu import TopologyError
from streamgpu.core.sizes import parse_size


@pytest.mark.parametrize(("size", "nbytes"), [(5, 5), ("512MB", 512 * 10**6), ("1.5 GiB", 3 << 29), ("2kb", 2000)])
def test_sizes(size, nbytes):
    assert parse_size(size, "limit") == nbytes


@pytest.mark.parametrize("bad", ["", "5", "5 parsecs", "0MB", -1, 1.5, True])
def test_a_bad_size_names_its_argument(bad):
    with pytest.raises(TopologyError, match="limit="):
        parse_size(bad, "limit")
