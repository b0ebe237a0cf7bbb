import numpy as np
import pytest

from podium import InputError
from podium.bundle.runtime import create_runtime
from podium.effort import Effort
from podium.onnx_graph import Graph
from podium_models.kernels.components import KernelComponent
from podium_models.kernels.kernel_ridge import KernelRidge
from podium_models.kernels.lengthscales import fit_kernel
from podium_models.kernels.partition import build_partition, find_cells
from podium_models.kernels.solver import KernelSolver, emit_expansions
from podium_models.kernels.warp import compute_leave_one_out_gradient

SMALL_SETTINGS = {"steps": 60, "block_rows": 128}


def test_exact_solver_matches_closed_form(rng):
    x = rng.normal(size=(300, 3))
    queries = rng.normal(size=(20, 3))
    y = rng.normal(size=(300, 2))
    components = [
        KernelComponent(rng.normal(size=(3, 3)), 1.0, True),
        KernelComponent(3 * np.eye(3), 0.2, False),
    ]

    def compute_kernel(a, b):
        broad, fine = (
            np.linalg.norm((a[:, None] - b) @ component.projection, axis=2) for component in components
        )
        return (1 + broad) * np.exp(-broad) + 0.2 * np.exp(-fine)

    expected = compute_kernel(queries, x) @ np.linalg.solve(compute_kernel(x, x) + 0.5 * np.eye(300), y)
    actual = KernelSolver(components, x, np.full(300, 0.5)).solve_exact(y).predict(queries)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_fit_kernel_gives_relevant_columns_short_lengthscales(rng):
    x = rng.normal(size=(1000, 8)).astype(np.float32)
    y = np.sin(3 * x[:, 2:3]) * x[:, 5:6]
    settings = {**KernelRidge.defaults, **SMALL_SETTINGS, "shape": "rough", "mixing": 0}
    inverse_lengthscales = np.linalg.norm(
        fit_kernel(x, y - y.mean(), settings, Effort()).components[0].projection, axis=1
    )
    assert inverse_lengthscales[[2, 5]].min() > 3 * np.delete(inverse_lengthscales, [2, 5]).max()


def test_exact_solver_falls_back_to_float64_for_a_tiny_ridge(rng):
    x = np.repeat(rng.normal(size=(50, 1)), 2, axis=0)
    solver = KernelSolver([KernelComponent(np.eye(1), 1.0, True)], x, np.full(100, 1e-9))
    np.testing.assert_allclose(solver.solve_exact(np.sin(x)).predict(x), np.sin(x), atol=1e-3)


def test_leave_one_out_gradient_matches_finite_differences(rng):
    factor, direction = rng.normal(size=(2, 6, 6))
    kernel = factor @ factor.T + np.eye(6)
    direction = 1e-6 * (direction + direction.T)
    targets = rng.normal(size=(6, 2))

    def sum_squared_errors(kernel):
        total = 0
        for row, others in enumerate(~np.eye(6, dtype=bool)):
            prediction = kernel[row, others] @ np.linalg.solve(kernel[others][:, others], targets[others])
            total += np.square(prediction - targets[row]).sum()
        return total

    gradient, mean_error = compute_leave_one_out_gradient(kernel[None], targets[None])
    assert 6 * mean_error == pytest.approx(sum_squared_errors(kernel))
    expected = sum_squared_errors(kernel + direction) - sum_squared_errors(kernel)
    assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_warp_fits_curved_contours_and_leaves_one_hot_columns_unchanged(harness, rng):
    x = np.column_stack([rng.uniform(-1, 1, (800, 4)), rng.integers(3, size=800)])
    train, valid = harness.split_data(x, np.sin(4 * np.abs(x[:, :4]).sum(axis=1)), levels=[5])
    plain, warped = (
        harness.fit("kernel", train, valid, **SMALL_SETTINGS, warp_steps=count) for count in (0, 120)
    )
    errors = [np.std(trained.predict(valid)[:, 0] - valid.y) for trained in (plain, warped)]
    assert errors[1] < 0.9 * errors[0]
    matrix = warped.design.transform(valid.x)
    np.testing.assert_array_equal(warped.warp.transform(matrix)[:, 4:], matrix[:, 4:])
    harness.check_export(warped, valid)


@pytest.mark.parametrize(("row_count", "levels"), [(4, []), (40, [4])])
def test_warp_exports_with_few_rows_or_no_number(harness, rng, row_count, levels):
    train, valid = harness.split_data(
        rng.integers(2, size=(row_count, 1)), rng.normal(size=row_count), levels=levels
    )
    harness.check_export(harness.fit("kernel", train, valid, steps=3, warp_steps=3), train)


@pytest.mark.slow
def test_local_solver_reduces_nystrom_error(harness, rng):
    x = rng.uniform(-1, 1, (3000, 4))
    train, valid = harness.split_data(
        x, x[:, 0] + np.sin(12 * x[:, 1]) * np.sin(12 * x[:, 2]) + 2 * x[:, 1] * x[:, 2]
    )
    large = {**SMALL_SETTINGS, "exact_rows": 0, "centres": 40, "cell_rows": 300}
    broad, combined = (harness.fit("kernel", train, valid, **large, local_rows=rows) for rows in (0, 10_000))
    errors = [np.std(trained.predict(valid)[:, 0] - valid.y) for trained in (broad, combined)]
    assert errors[1] < 0.5 * errors[0] < 0.35 * valid.y.std()
    harness.check_export(combined, valid)


@pytest.mark.slow
def test_export_stores_each_center_once_and_one_hot_columns_as_bytes(harness, rng):
    x = np.column_stack([rng.normal(size=(2000, 4)), rng.integers(12, size=(2000, 3))])
    train, valid = harness.split_data(x, np.sin(3 * x[:, 0]) + x[:, 4], levels=(14, 14, 14))
    trained = harness.fit("kernel", train, valid, steps=3, exact_rows=0, centres=40, cell_rows=200)
    harness.check_export(trained, valid)
    graph = Graph({"x": train.x})
    model = graph.finish({"scores": (trained.emit(graph, graph.input("x")), train.x[:, :1])})
    assert model.ByteSize() < 0.8 * trained.design.transform(train.x).nbytes


@pytest.mark.parametrize("row_count", [1, 30])
def test_local_solution_with_one_cell_and_an_unread_column_exports(rng, row_count):
    x = np.ones((30, 3), np.float32)
    component = KernelComponent(np.array([[1.0], [0.0], [2.0]]), 1.0, False)
    solver = KernelSolver([component], x, np.full(30, 0.5))
    expansion = solver.solve_local(rng.normal(size=(30, 1)), row_count, Effort())
    feed = {"x": rng.normal(size=(5, 3)).astype(np.float32), "initial": np.zeros((5, 1))}
    graph = Graph(feed)
    scores = emit_expansions(graph, [expansion], graph.input("x"), graph.input("initial"))
    runtime = create_runtime(graph.finish({"scores": (scores, feed["initial"])}).SerializeToString())
    np.testing.assert_allclose(runtime(feed)["scores"], expansion.predict(feed["x"]), atol=1e-12)


def test_partition_bounds_cell_size_except_for_duplicates(rng):
    x = np.vstack([rng.integers(9, size=(900, 3)), np.full((200, 3), 20)]).astype(np.float32)
    cells = find_cells(build_partition(x, np.ones(3), 50), x)
    assert np.bincount(cells[:900]).max() <= 50
    assert len(set(cells[900:])) == 1


def test_knn_with_one_neighbor_returns_training_target(harness, rng):
    train, _ = harness.split_data(rng.normal(size=(200, 3)), rng.normal(size=200))
    scores = harness.fit("knn", train, None, neighbours=1, steps=0).predict(train)
    np.testing.assert_allclose(scores[:, 0], train.y, atol=0.01)


def test_kernel_rejects_unknown_shape(harness, rng):
    with pytest.raises(InputError, match=r"'round'.*smooth, rough, both"):
        harness.fit(
            "kernel", *harness.split_data(rng.normal(size=(40, 1)), rng.normal(size=40)), shape="round"
        )
