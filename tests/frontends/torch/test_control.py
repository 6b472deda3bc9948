"""Branches, loops and assertions in exported programs, against eager PyTorch."""

import pytest
import torch
from torch._higher_order_ops import while_loop
from torch.export import Dim

import plait
import plait.torch
from plait.frontends import import_model
from tests.frontends.torch.programs import assert_agrees, exported, module_of, saved

X = torch.linspace(0.1, 1, 12).reshape(4, 3)
ROWS = ({0: Dim("rows")},)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """In eager mode, `cond` and `while_loop` compile themselves, up to a limit of variants."""
    yield
    torch.compiler.reset()


def branching(self, x):
    doubled = x * 2
    return torch.cond(
        x.sum() > 0, lambda x: (self.layer(x), doubled + 1), lambda x: (x.cos(), -doubled), (x,)
    )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_data_chooses_a_branch_that_captures_weights_and_values(backend, tmp_path):
    module = module_of(branching, layer=torch.nn.Linear(3, 3))
    model = plait.load(
        saved(exported(module, X, sizes=ROWS), tmp_path), backends=[backend], strict=True
    )
    assert_agrees(model, module, X)
    assert_agrees(model, module, -X[:3])


def test_the_nodes_of_a_region_have_names_of_their_own():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.cos() + 1, lambda x: x.cos() * 3, (x.cos(),))

    sources = import_model(exported(module_of(forward), X)).sources
    regions = [source.name.rpartition(".")[0] for source in sources if source.op_type == "cos"]
    assert regions == ["", "true_graph_0", "false_graph_0"]


def test_sizes_choose_a_branch():
    def forward(self, x):
        rows = x.shape[0]
        return torch.cond((rows > 4) & (rows % 3 != 0) | (rows == 2), torch.sin, torch.cos, (x,))

    model = plait.load(exported(module_of(forward), X, sizes=ROWS))
    for rows, function in {2: torch.sin, 4: torch.cos, 5: torch.sin, 6: torch.cos}.items():
        assert_agrees(model, function, torch.rand(rows, 3))


@pytest.mark.parametrize("flag", [True, False])
def test_a_constant_predicate_leaves_no_branch(flag):
    def forward(self, x):
        return torch.cond(self.flag, lambda x: x.sin(), lambda x: x.cos(), (x,))

    program = exported(module_of(forward, flag=torch.tensor(flag)), X)
    assert [node.op.name for node in import_model(program).graph.nodes] == [
        "Sin" if flag else "Cos"
    ]


def test_branches_give_different_sizes():
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x[:1] + 1, lambda x: x[:3] * 2, (x,))
        return y.reshape(-1) + y.shape[0]

    module = module_of(forward)
    model = plait.load(exported(module, X))
    assert_agrees(model, module, X)
    assert_agrees(model, module, -X)


def test_a_loop_with_a_branch_inside_runs_as_often_as_data_says(tmp_path):
    def forward(self, x, limit):
        def trip(count, y):
            return count + 1, torch.cond(count % 2 == 0, lambda y: y + x, self.layer, (y,))

        return while_loop(lambda count, _: count < limit, trip, (torch.tensor(0), x.clone()))

    module = module_of(forward, layer=torch.nn.Linear(3, 3))
    model = plait.load(saved(exported(module, X, torch.tensor(2), sizes=(*ROWS, None)), tmp_path))
    for limit in (0, 1, 5):
        assert_agrees(model, module, X[:3], torch.tensor(limit))


def test_a_loop_carries_an_integer():
    def forward(self, x):
        count, y = while_loop(lambda i, y: i < y.shape[0], lambda i, y: (i + 2, y * 2 + i), (0, x))
        return y + count, count

    module = module_of(forward)
    model = plait.load(exported(module, X, sizes=ROWS))
    assert_agrees(model, module, X)
    assert_agrees(model, module, torch.rand(7, 3))


def test_inside_torch_compile_only_control_flow_with_known_sizes_is_taken():
    def forward(x):
        x = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        count, x = while_loop(lambda i, y: i < 3, lambda i, y: (i + 2, y + i), (0, x))
        return torch.cond(x.sum() > 0, lambda x: x[:1] + 1, lambda x: x[:3] * 2, (x,)) + count

    compiled = torch.compile(forward, backend="plait", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(X), X[:1].sin() + 7)
        report = str(plait.torch.explain(compiled, X))
    assert report.count("data decides") >= 1
    assert "1 higher_order.cond" in report.partition("In PyTorch")[0]


def test_a_number_from_data_is_a_size_and_its_assertions_are_checked():
    def forward(self, count):
        size = count.item()
        torch._check(size >= 0)
        torch._check(size < 10)
        return torch.arange(size) * 2

    module = module_of(forward)
    model = plait.load(exported(module, torch.tensor(3)))
    for count in (0, 9):
        assert_agrees(model, module, torch.tensor(count))
    for count in (-1, 10):
        with pytest.raises(plait.InputError, match="assertion failed"):
            model(count)


def test_a_truth_from_data_chooses_a_branch():
    def forward(self, x, flag):
        return torch.cond(flag.item(), lambda x: x.sin(), lambda x: x.cos(), (x,))

    model = plait.load(exported(module_of(forward), X, torch.tensor(True)))
    torch.testing.assert_close(torch.from_numpy(model(X, True)), X.sin())
    torch.testing.assert_close(torch.from_numpy(model(X, False)), X.cos())


def test_an_assertion_on_a_tensor_is_checked():
    def forward(self, x):
        torch._assert_async(x.sum() > 0, "the sum {must} be positive")
        return x + 1

    module = module_of(forward)
    model = plait.load(exported(module, X))
    assert_agrees(model, module, X)
    with pytest.raises(plait.InputError, match=r"the sum \{must\} be positive"):
        model(-X)


def test_a_constrained_range_is_checked():
    def forward(self, count):
        torch.sym_constrain_range(size := count.item(), min=3, max=5)
        return count + size

    model = plait.load(exported(module_of(forward), torch.tensor(4)))
    assert (model(3), model(5)) == (6, 10)
    for count in (2, 6):
        with pytest.raises(plait.InputError):
            model(count)


def test_blocks_that_switch_gradients_and_autocast():
    def forward(self, x):
        with torch.enable_grad():
            y = x.to(torch.float64).sin().float()
        with torch.autocast("cpu", torch.bfloat16):
            return y, (y @ torch.eye(3)).float()

    module = module_of(forward)
    program = exported(module, X)
    assert "wrap_with_set_grad_enabled" in str(program)
    assert "wrap_with_autocast" in str(program)
    assert_agrees(plait.load(program), module, X)


@pytest.mark.parametrize(
    ("limit", "value", "message"), [("MAX_NODES", 12, r"has \d+ nodes"), ("MAX_NESTING", 0, "nest")]
)
def test_regions_count_towards_the_limits(limit, value, message, monkeypatch):
    program = exported(module_of(branching, layer=torch.nn.Linear(3, 3)), X)
    assert len(program.graph.nodes) <= 12
    monkeypatch.setattr(f"plait.frontends.common.size_limits.{limit}", value)
    with pytest.raises(plait.UnsupportedError, match=message):
        import_model(program)
