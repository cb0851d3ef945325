"""A plan in a notebook: as a table, and as a picture."""

import dataclasses

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from dask_distspmm.plan.plan import Choice

A, B = sp.csr_array(np.eye(128)[::-1]), da.empty((128, 4), chunks=(32, -1))


def test_the_table_has_every_choice_as_text():
    plan = dsp.plan(A, B, dsp.Topology(2, 2), placement="keep")
    assert "(128 x 128, 128 nonzeros) @ (128 x 4) on 4 workers" in plan._repr_html_()
    assert ">4.00 kiB<" in plan._repr_html_()
    plan = dataclasses.replace(plan, choices={"<i>": Choice("<u>", "a & <s>")})
    for text in (">&lt;i&gt;<", ">&lt;u&gt;<", ">a &amp; &lt;s&gt;<"):
        assert text in plan._repr_html_()


def test_the_picture_has_the_density_the_owners_and_the_traffic():
    pytest.importorskip("matplotlib", reason="Plan.plot needs Matplotlib")
    plan = dsp.plan(A, B, dsp.Topology(2, 2), placement="keep")
    picture = plan.plot()
    left, right, *_ = picture.axes
    density, owners = left.collections
    np.testing.assert_allclose(density.get_array().filled(0), np.eye(4)[::-1])
    assert [line.tolist() for line in owners.get_segments()] == [
        [[32 * n, n], [32 * n + 32, n]] for n in range(4)
    ]
    traffic = right.images[0].get_array().filled(0)
    np.testing.assert_array_equal(traffic, np.eye(4)[::-1] * 32 * 4 * 8)
    assert picture._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("matrix", "topology"), [(A, None), (A * 0, dsp.Topology(1, 2))]
)
def test_a_plan_with_nothing_to_move_is_drawn_too(matrix, topology):
    pytest.importorskip("matplotlib", reason="Plan.plot needs Matplotlib")
    matrix = sp.csr_array(matrix.toarray())
    picture = dsp.plan(matrix, B, topology).plot()
    assert picture.axes[1].get_title() == "0 B between nodes, 0 B within"
    assert picture._repr_png_().startswith(b"\x89PNG")
